"""`input.answer`."""

import pytest

from support.builtin import reference_logprobs
from support.data import CONTEXT, LIMITS, make_job, write_lines
from support.jobs import read_stats, tokenmill, write_job
from support.models import TINY_EOS_ID
from tokenmill import read_results
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.engine import Engine
from tokenmill.rows.prepare import Preparer
from tokenmill.store.folder import OutputFolder
from tokenmill.store.verify import verify_output


@pytest.fixture
def tokenizer(tiny_model):
    return load_tokenizer(locate_model(Engine(model=str(tiny_model))))


@pytest.fixture
def prepare(tmp_path, tiny_model):
    """The prompt and the answers of one row as the engine gets them, or its error."""

    def run(row, sampling=None, **settings):
        path = write_lines(tmp_path / "a.jsonl", [row])
        job = make_job(path, tiny_model, input={"answer": [*row][-1], **settings}, sampling=sampling or {})
        dataset = open_dataset(job)
        prepared = Preparer(job, dataset.layout, locate_model(job.engine), LIMITS).prepare(next(dataset.windows()))
        if len(prepared.errors):
            return "{error_code}: {error}".format(**prepared.errors.to_pylist()[0])
        (request,) = prepared.requests.to_pylist()
        return request["input_ids"], request["answers"]

    return run


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [("ba", [" ko", " é😀"]), ("baba ", ["ko", "?"]), ("ba k", ["o", "i la"]), ("é😀 " * 6 + "ba ", ["ko"])],
)
def test_answers_are_tokenised_as_the_whole_text_and_all_start_at_one_place(prepare, tokenizer, prompt, answers):
    ids, scored = prepare({"prompt": prompt, "options": answers})
    assert [ids + each for each in scored] == tokenizer.encode([prompt + answer for answer in answers])
    assert prompt.startswith(tokenizer.decode([ids[1:]])[0]) and len(tokenizer.encode([prompt])[0]) - len(ids) <= 2


def test_integers_are_ids_only_where_that_is_plain(prepare, tokenizer):
    assert prepare({"input_ids": [5], "a": [12, 15]}) == ([5], [[12, 15]])
    assert prepare({"input_ids": [5], "a": [[12], [15, 16]]}) == ([5], [[12], [15, 16]])
    assert prepare({"prompt": "=", "output_ids": [12, 15]}, column="prompt")[1] == [[12, 15]]
    assert tokenizer.decode(prepare({"prompt": "=", "options": [12, 15]})[1]) == ["12", "15"]
    assert tokenizer.decode(prepare({"prompt": "=", "a": 42})[1]) == ["42"]


def test_a_chat_is_ready_for_the_answer_and_keep_stop_scores_its_end(prepare, tokenizer):
    ids, (answer,) = prepare({"messages": [{"role": "user", "content": "ba"}], "a": " ko"}, {"keep_stop": True})
    assert tokenizer.decode([ids, answer]) == ["<s>user: ba\nassistant:", " ko</s>"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (None, "bad_answer: an answer is null"),
        (["ko", ""], "bad_answer: an answer is empty"),
        ([], "bad_answer: there are 0 answers"),
        (["ko"] * 1025, "bad_answer: there are 1,025 answers"),
        ([9999], "bad_answer: an answer has an id outside"),
        ([{"role": "assistant", "content": "ko"}], "bad_answer: expected text"),
        ("\ud800", "bad_answer: an answer holds half"),
        ([7] * (CONTEXT - 1), "prompt_too_long: beside an answer of 63 tokens, the prompt has 2 tokens"),
        ([7] * CONTEXT, "prompt_too_long: an answer has 64 tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_answer_is_an_error_row(prepare, answer, error):
    assert prepare({"input_ids": [5, 6], "a": answer}).startswith(error)


def test_a_path_that_no_row_has_is_refused(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "ba", "gold": gold} for gold in ({"text": "ko"}, {"n": 1})])
    with pytest.raises(InvalidJob, match=r"no row has a value at gold\.txet"):
        open_dataset(make_job(path, input={"answer": "gold.txet"}))


def test_a_long_prompt_gives_way_to_its_longest_answer(prepare):
    row = {"input_ids": list(range(3, 103)), "a": [[7], [7] * 10]}
    assert prepare(row, too_long="keep_end")[0] == row["input_ids"][10 - CONTEXT :]


@pytest.mark.parametrize(
    "option", [{"max_tokens": 5}, {"temperature": 0.7}, {"choices": ["a"]}, {"stop": "x"}], ids=str
)
def test_an_option_for_decoding_is_refused(option):
    with pytest.raises(InvalidJob, match=f"sampling.{next(iter(option))}: remove it"):
        make_job("a.jsonl", input={"answer": "a"}, sampling=option)


def test_a_job_gives_transformers_scores_for_each_answer_on_one_prefill(tmp_path, quick_model):
    prompt = list(range(3, 51))
    rows = [
        {"input_ids": prompt, "a": [[60, 61, 62], [63], [64, TINY_EOS_ID]]},
        {"input_ids": [9999], "a": [[60]]},
        {"input_ids": [70] * 60, "a": [[71] * 4]},  # all of the context
    ]
    sections = {"input": {"path": write_lines(tmp_path / "a.jsonl", rows), "answer": "a"}, "max_error_rate": 1}
    engine = {"model": quick_model, "max_sequence_tokens": 64}
    job = write_job(tmp_path, engine=engine, sampling={"top_logprobs": 2, "max_tokens": 256}, **sections)
    assert "10 scored" in (summary := tokenmill("run", job)) and "prompt tokens/s" in summary
    assert "-> (log-probability -" in summary
    assert verify_output(OutputFolder(tmp_path / "out"))[1] == []
    results = read_results(tmp_path / "out")
    assert "prompt_logprobs" not in results.schema.names
    assert [(each.row, each.sample, each.error_code) for each in results if each.row == 1] == [(1, 0, "bad_token_id")]
    scored = [result for result in results if result.row != 1]
    assert [result.output_ids for result in scored] == rows[0]["a"] + rows[2]["a"]
    for result in scored:
        ids, answer = result.source["input_ids"], result.output_ids
        reference = reference_logprobs(quick_model, ids + answer)[len(ids) - 1 : -1]
        assert result.logprobs == pytest.approx(reference[range(len(answer)), answer], abs=2e-4)
        assert result.cumulative_logprob == pytest.approx(sum(result.logprobs))
        assert [top[0] for top in result.top_ids] == reference.argmax(1).tolist()
        assert (result.finish_reason, result.num_prompt_tokens) == ("stop", len(ids))
    # The later answers compute again only the prompt's last page, whose last token predicts their first.
    assert read_stats(tmp_path / "out")["counters"]["prefill_tokens"] == (48 + 3) + (16 + 1) + (16 + 2) + 64
