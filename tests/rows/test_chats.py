"""A chat gets the ids that transformers gives it, or an error row where the model would not see all of it."""

import json
import random
import shutil

import pyarrow as pa
import pytest

from support.data import ROOMY, make_job, prompts_of, run_table, texts_of, write_lines, write_parquet
from tokenmill.errors import InvalidJob

# Each is written in the manner of a family of models.
STYLES = {
    # Tools and calls as JSON, arguments as a record or as text, and reasoning only after the last question.
    "json": """
{%- if tools %}<tools>{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</tools>{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
[{{ m.role }}]
    {%- if m.reasoning_content and loop.index > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content if m.content is string }}
    {%- for call in m.tool_calls %}<call>{{ call.function.name }} {% set arguments = call.function.arguments %}
        {{- arguments if arguments is string else arguments | tojson }}</call>
    {%- endfor %}{{ eos_token }}
{% endfor %}
{%- if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}""",
    # Arguments one by one, content in parts, each of them trimmed, and reasoning under another name.
    "parts": """
{{- bos_token }}{% for tool in tools or [] %}def {{ tool.function.name }}({{ tool.function.parameters | join(', ') }})
{% endfor %}
{%- for m in messages %}
<{{ m.role }}>{% if 'thinking' in m %}({{ m.thinking }}){% endif %}
    {%- if m.content is string or m.content is mapping %}{{ m.content | trim }}
    {%- else %}{% for part in m.content %}{{ part.text | trim }}|{% endfor %}{% endif %}
    {%- for call in m.get('tool_calls', []) %}{{ call.function.name }}(
        {%- for key, value in call.function.arguments.items() %}{{ key }}={{ value }},{% endfor %})
    {%- endfor %}</{{ m.role }}>
{% endfor %}{{ '<assistant>' if add_generation_prompt }}""",
    # The system prompt comes after the tools, results are encoded, and a message is known by its keys.
    "keys": """
{%- if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{%- for m in messages | selectattr('role', '==', 'system') %}{{ m.content + '\\n' }}{% endfor %}
{%- for m in messages | rejectattr('role', '==', 'system') %}
{{ m.role | upper }} {{ m | list | join(' ') }}: {{ m.reasoning_content }}
    {{- m.content | tojson if m.role == 'tool' else m.content }}
    {{- m.tool_calls | map(attribute='function') | list | tojson if 'tool_calls' in m }}
{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}""",
    # No tools, and nothing of an assistant's turn before the end of its reasoning.
    "forgetful": """
{%- for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}: {{ m.content.split('</think>')[-1] }};
{%- endfor %}""",
}
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
RESULT = {"role": "tool", "content": "ok"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"n": {"default": None}}}}]
SCORING = {"max_tokens": 0, "prompt_logprobs": True}


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **fields}


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folders = {style: shutil.copytree(tiny_model, tmp_path_factory.mktemp(style) / "model") for style in STYLES}
    for style, folder in folders.items():
        (folder / "chat_template.jinja").write_text(STYLES[style])
    return folders


@pytest.fixture
def render(tmp_path, models):
    """The prompt of each chat or row, or its error."""

    def texts(style, *rows, **sections):
        path = write_lines(tmp_path / "a.jsonl", [row if isinstance(row, dict) else {"messages": row} for row in rows])
        return texts_of(path, models.get(style, style), **sections)

    return texts


def random_row(rng, style):
    def text():
        return "".join(rng.choices(["ba", " ", "é", '"', "<b>", "\n", "7", "user"], k=3)) + "x"

    def shuffled(record):
        return dict(rng.sample(list(record.items()), len(record)))

    def arguments():
        return {key: rng.choice([3, 2.5, 3.0, None, True, text(), [1, 0.5], {}]) for key in rng.sample("nuab", 2)}

    def content():
        return (
            [{"type": "text", "text": text()} for _ in range(2)] if style == "parts" and rng.random() < 0.5 else text()
        )

    def assistant(**fields):
        reasoning = {rng.choice(["reasoning_content", "reasoning", "thinking", "refusal"]): rng.choice([text(), None])}
        return {"role": "assistant", "content": content(), **reasoning, **fields}

    chat = [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        chat.append({"role": "user", "content": content()})
        for _ in range(rng.randrange(3)):
            encode = json.dumps if style == "json" and rng.random() < 0.5 else dict
            calls = [{"function": shuffled({"name": "f", "arguments": encode(arguments())})} for _ in range(2)]
            result = text() if style == "json" or rng.random() < 0.5 else arguments()
            chat.append(assistant(tool_calls=calls, content=rng.choice([None, "", text()])))
            chat.append({"role": "tool", "content": result, "tool_call_id": "c1"})
        chat.append(assistant(tool_calls=None))
    tools = [{"function": shuffled({"name": text(), "parameters": arguments()})} for _ in range(rng.randrange(3))]
    chat = chat[: rng.choice([-1, None])]
    return {"messages": list(map(shuffled, chat)), "tools": rng.choice([tools, tools, None])}


@pytest.mark.parametrize("is_scored", [False, True])
@pytest.mark.parametrize("style", ["json", "parts", "keys"])
def test_random_chats_with_tools_get_transformers_ids(tmp_path, models, style, is_scored):
    import transformers
    from transformers.utils import chat_template_utils

    if not hasattr(chat_template_utils, "_alias_reasoning_fields"):
        pytest.skip("this transformers does not yet read reasoning under each of its names")
    rng, theirs = random.Random(style), transformers.AutoTokenizer.from_pretrained(models[style])
    rows, expected = [random_row(rng, style) for _ in range(60)], []
    for row in rows:
        is_answered = row["messages"][-1]["role"] == "assistant"
        options = {"add_generation_prompt": not is_answered, "continue_final_message": is_answered and not is_scored}
        expected.append(theirs.apply_chat_template(row["messages"], row["tools"], return_dict=False, **options))
    path = write_lines(tmp_path / "a.jsonl", rows)
    assert prompts_of(path, models[style], ROOMY, sampling=SCORING if is_scored else {}) == expected


@pytest.mark.parametrize("style", ["json", "parts", "keys"])
def test_openais_string_arguments_are_not_encoded_twice(render, style):
    arguments = [{"n": 3, "u": None}, {}]
    as_records = render(style, *([USER, calling(each), RESULT] for each in arguments))
    assert render(style, *([USER, calling(json.dumps(each)), RESULT] for each in arguments)) == as_records


@pytest.mark.parametrize("style", ["json", "keys", "forgetful"])
def test_parts_are_joined_for_a_template_that_would_drop_them_print_them_or_fail(render, style):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    joined, plain, image = render(style, *([USER | {"content": each}] for each in (parts, "Hi", [{"type": "image"}])))
    assert joined == plain and image == "bad_messages: message 0 holds a part that is not text, but image"


@pytest.mark.parametrize(
    ("style", "chat", "dropped"),
    [
        ("json", [{"role": "developer", "content": "Hi"}, USER], "content of message 0, whose role is developer"),
        ("json", [USER, {"role": "human", "content": "s"}], "content of message 1, whose role is human"),
        ("json", [USER, calling({}), RESULT | {"content": 22}], "content of message 2"),
        ("forgetful", [USER, calling({"n": 1}), USER], "tool call of message 1"),
        ("forgetful", [USER, ANSWER | {"content": "<think>Hi</think>Yo"}], "reasoning of message 1"),
        ("forgetful", [USER, ANSWER | {"reasoning": "Hi"}], "reasoning of message 1"),
        ("forgetful", [USER, ANSWER | {"content": "<think>\n\n</think>Yo"}], None),
        ("forgetful", [USER, ANSWER | {"content": "<think>hm</think>Yo", "thinking": "hm"}, USER], None),
    ],
)
def test_text_that_the_template_would_drop_makes_an_error_row(render, style, chat, dropped):
    for sampling in ({}, SCORING):
        whole, result = render(style, [USER, ANSWER], chat, sampling=sampling)
        assert not whole.startswith("bad_messages")
        assert result.startswith(f"bad_messages: the chat template would drop the {dropped or ''}") == bool(dropped)


def test_a_last_turn_is_continued_only_where_nothing_of_it_is_lost(render):
    thinking, call = render("json", [USER, {"role": "assistant", "reasoning": "So"}], [USER, calling({"n": 1})])
    assert thinking.endswith("[assistant]<think>So") and "would drop the tool call of message 1" in call


def test_words_beside_a_call_may_be_left_out_once_the_turn_is_over(render, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content if loop.revindex < 3 or not m.tool_calls }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }};{% endfor %}"
    )
    call = calling({}, content="Hm")
    once, twice = render(
        model, *([USER, each, RESULT, ANSWER, USER] for each in (call, call | {"tool_calls": call["tool_calls"] * 2}))
    )
    assert once == "Hi;f;ok;Yo;Hi;" and "would drop the tool call of message 1" in twice


def test_sharegpt_needs_no_settings(render):
    turns = [("system", "Be"), ("human", "Hi"), ("function_call", '{"name": "f", "arguments": {"n": 3}}')]
    turns += [("observation", "ok"), ("gpt", "Yo"), ("human", "Hi")]
    sharegpt = {"id": "a", "conversations": [{"from": who, "value": text} for who, text in turns]}
    chat = [{"role": "system", "content": "Be"}, USER, calling({"n": 3}), RESULT, ANSWER, USER]
    assert render("json", sharegpt) == render("json", chat)


def test_tools_come_from_their_column_in_any_form(render, tmp_path, models):
    tool = json.dumps(TOOLS[0])
    with_tools, without = f"<tools>{tool}\n</tools>[user]Hi</s>\n[assistant]", "[user]Hi</s>\n[assistant]"
    rows = [{"messages": [USER], "tools": each} for each in (TOOLS, json.dumps(TOOLS), [tool], None, "", "a saw")]
    *good, bad = render("json", *rows)
    assert good == [with_tools] * 3 + [without] * 2 and bad.endswith("set input.chat_options: {tools: null}")
    assert render("json", *rows, input={"chat_options": {"tools": None}}) == [without] * 6
    assert render("json", {"body": rows[0]}, input={"column": "body.messages"}) == [with_tools]
    assert render("json", {"q": "Hi", "tools": TOOLS}, input={"template": [USER | {"content": "{{ q }}"}]}) == [
        with_tools
    ]
    named = {"chat_options": {"tools": {"column": "functions"}}}
    assert render("json", {"messages": [USER], "functions": TOOLS}, input=named) == [with_tools]
    with pytest.raises(InvalidJob, match="has no variable tools"):
        render("forgetful", {"messages": [USER], "functions": TOOLS}, input=named)

    tools = [[{"name": "f", "parameters": {key: 1}}] for key in "ab"]
    path = write_parquet(tmp_path / "a.parquet", pa.table({"messages": [[USER]] * 2, "tools": tools}))
    assert [text.split("\n")[0] for text in texts_of(path, models["json"])] == [
        f"<tools>{json.dumps(*each)}" for each in tools
    ]


def test_any_chat_option_can_come_from_a_column(tmp_path, models):
    (tmp_path / "a.csv").write_text("q,think\na,False\nb,true\nc,\nd,no\n")
    settings = {"template": [USER | {"content": "{{ q }}"}], "chat_options": {"enable_thinking": {"column": "think"}}}
    *good, bad = texts_of(tmp_path / "a.csv", models["json"], input=settings)
    assert [text.endswith("</think>") for text in good] == [True, False, False]
    assert bad == "bad_option: enable_thinking should be true or false, not no"
    with pytest.raises(InvalidJob, match=r"input.chat_options.enable_thinking: .* Did you mean think\?"):
        settings["chat_options"]["enable_thinking"]["column"] = "thnk"
        run_table(make_job(tmp_path / "a.csv", models["json"], input=settings))


def test_chats_of_any_shape_are_refused_for_a_model_without_a_template(render, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    for chat in ([USER], [USER, calling({}), RESULT]):
        with pytest.raises(InvalidJob, match="has no chat template"):
            render(model, chat)


def test_a_model_may_have_another_template_for_tools(render, tmp_path, tiny_model):
    import transformers

    model, theirs = (
        shutil.copytree(tiny_model, tmp_path / "model"),
        transformers.AutoTokenizer.from_pretrained(tiny_model),
    )
    theirs.chat_template = {"default": STYLES["forgetful"], "tool_use": STYLES["json"]}
    theirs.save_pretrained(model)
    expected = [
        theirs.apply_chat_template([USER], each, add_generation_prompt=True, tokenize=False) for each in (TOOLS, None)
    ]
    assert render(model, {"messages": [USER], "tools": TOOLS}, [USER]) == expected and expected[1] == "user: Hi;"
