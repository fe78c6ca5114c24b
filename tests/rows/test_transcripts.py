"""`output.messages`."""

import json

import pytest

from support import store
from support.data import ROOMY, make_job, run_table, write_lines
from support.jobs import write_bare_model
from support.models import TINY_EOS_ID, save_tiny_tokenizer
from tokenmill import export_results, read_results
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_rows
from tokenmill.report.finish import finish_attempt
from tokenmill.report.summary import summarize

TEMPLATE = """{{ tools | tojson }} Call as <tool_call>\\n{"name": ...}
{% for message in messages %}{{ message | tojson }}{% endfor %}
{% if add_generation_prompt %}<think>{% if not think %}</think>{% endif %}{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "f"}}]
HI = [{"role": "user", "content": "Hi"}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"n": 3, "u": None}}}
CALLING = 'Hm.</think><tool_call>{"name": "f", "arguments": {"n": 3, "u": null}}</tool_call>'
CALLED = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_bare_model(tmp_path_factory.mktemp("thinker"))
    save_tiny_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def run(tmp_path, model):
    """The results where each row's answer is its column `says`, which is cut off if it ends in dots."""

    def run(rows, output=None, **sections):
        path = write_lines(tmp_path / "a.jsonl", rows)
        job = make_job(
            path, model, engine={"weights": "random"}, output={"messages": True, **(output or {})}, **sections
        )

        def answer(request):
            text = rows[request.row]["says"]
            (ids,) = load_tokenizer(locate_model(job.engine)).encode([text], is_chat=True)
            ending = ([], "length") if text.endswith("...") else ([TINY_EOS_ID], "stop")
            return [{"output_ids": ids + ending[0], "finish_reason": ending[1]}]

        return run_table(job, answer, ROOMY)

    return run


def test_the_chat_ends_with_the_parsed_answer_beside_what_a_trainer_renders_it_with(run):
    rows = [
        {"messages": HI, "tools": TOOLS, "think": True, "says": CALLING},
        {"messages": [{"from": "human", "value": "Hi"}], "think": False, "says": "Hello."},
        {"messages": None, "says": ""},
    ]
    lines = python_rows(run(rows, input={"chat_options": {"think": {"column": "think"}}}))
    assert [(line["messages"], line["tools"], line["chat_template_kwargs"]) for line in lines] == [
        ([*HI, CALLED], TOOLS, {"think": True}),
        ([*HI, {"role": "assistant", "content": "Hello."}], None, {"think": False}),
        (None, None, {}),
    ]
    assert [line["source_messages"] for line in lines] == [row["messages"] for row in rows]


@pytest.mark.parametrize(
    ("sections", "content"),
    [
        ({"sampling": {"keep_stop": True}}, "One. Two."),
        ({"sampling": {"stop": " Tw"}, "output": {"include_prompt": True}}, "One."),
        ({"output": {"text": False}}, "One. Two."),
    ],
    ids=str,
)
def test_the_last_turn_is_the_answer_alone(run, sections, content):
    (line,) = python_rows(run([{"messages": HI, "says": "One. Two."}], **sections))
    assert line["messages"] == [*HI, {"role": "assistant", "content": content}] and "tools" not in line


def test_plain_text_has_no_chat_to_end(run):
    with pytest.raises(InvalidJob, match="the prompts are not chats"):
        run([{"prompt": "Hi", "says": ""}])


def test_exports_hold_nothing_else_that_a_trainer_would_take_for_the_data(run, tmp_path):
    import datasets

    rows = [{"prompt": "Hi", "tools": TOOLS, "says": text} for text in (CALLING, "So...", "Hm.</think>No.")]
    settings = {"template": [{"role": "user", "content": "{{ prompt }}"}], "chat_options": {"think": True}}
    table = run([*rows, {"prompt": None, "says": ""}], input=settings)
    assert "prompt" not in table.column_names and table["source_prompt"][0].as_py() == "Hi"
    with store.attempt_on(tmp_path / "out", 4, fingerprint=store.FINGERPRINT | {"input prompt": "prompt"}) as attempt:
        store.commit(store.writer_for(attempt, schema=table.schema), table)
        assert summarize(attempt.out, finish_attempt(attempt)).startswith("Row 0: Hi\n")
    assert next(iter(read_results(tmp_path / "out"))).messages == [*HI, CALLED]

    replies = CALLED, {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}
    expected = [{"messages": [*HI, each], "tools": TOOLS, "chat_template_kwargs": {"think": True}} for each in replies]
    for name in ("sft.jsonl", "sft.parquet"):
        export_results(tmp_path / "out", tmp_path / name, style="sft")
    assert list(map(json.loads, (tmp_path / "sft.jsonl").read_text().splitlines())) == expected
    assert datasets.Dataset.from_parquet(str(tmp_path / "sft.parquet"), cache_dir=str(tmp_path)).to_list() == expected


def test_other_results_are_no_file_for_fine_tuning(tmp_path):
    store.run(tmp_path / "out", 2)
    with pytest.raises(InvalidJob, match=r"output\.messages: true"):
        export_results(tmp_path / "out", tmp_path / "sft.jsonl", style="sft")


def test_a_batchs_output_file_has_calls_as_openai_writes_them(run, tmp_path):
    table = run([{"messages": HI, "says": CALLING}], input={"chat_options": {"think": True, "tools": TOOLS}})
    with store.attempt_on(tmp_path / "out", 1) as attempt:
        store.commit(store.writer_for(attempt, schema=table.schema), table)
    export_results(tmp_path / "out", tmp_path / "done.jsonl", style="openai-batch")
    line = json.loads((tmp_path / "done.jsonl").read_text())
    (choice,) = line["response"]["body"]["choices"]
    assert (line["custom_id"], choice["finish_reason"], choice["message"]["content"]) == ("0", "tool_calls", None)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"n": 3, "u": null}'}
    assert choice["message"]["reasoning_content"] == "Hm."
