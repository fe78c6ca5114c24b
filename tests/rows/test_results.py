import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import LIMITS, make_job, run_table, write_parquet
from support.jobs import ECHO, read_rows, read_stats, tokenmill, write_job
from support.models import TINY_EOS_ID as EOS
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.batches import completion_schema, pack_completions
from tokenmill.executors.stops import cut_at_stop_string
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.rows.finish import Finisher
from tokenmill.rows.prepare import Preparer


@pytest.fixture
def tokenizer(tiny_model):
    return load_tokenizer(locate_model(Engine(model=str(tiny_model))))


@pytest.fixture
def finish(tmp_path, tiny_model):
    """The result of one row whose executor gave these ids, the nth with a log-probability of -n."""

    def run(ids, reason="stop", output=None, **sampling):
        path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[50, 51]]})
        job = make_job(
            path, tiny_model, output=output or {}, sampling={"logprobs": True, "top_logprobs": 1, **sampling}
        )
        logprobs = [-float(n + 1) for n in range(len(ids))]
        line = {"output_ids": ids, "finish_reason": reason, "logprobs": logprobs, "cumulative_logprob": -99}
        line |= {"top_ids": [[id_] for id_ in ids], "top_logprobs": [[value] for value in logprobs]}
        result = run_table(job, lambda request: [line] * request.sampling.num_samples).to_pylist()[0]
        count = result["num_output_tokens"]
        assert (result["logprobs"], result["top_ids"]) == (logprobs[:count], line["top_ids"][:count])
        assert result["top_logprobs"] == line["top_logprobs"][:count]
        assert result["cumulative_logprob"] == (-99 if "beam_width" in sampling else sum(logprobs[:count]))
        return result

    return run


@pytest.mark.parametrize(
    ("ids", "reason", "sampling", "expected"),
    [
        ([5, 6, EOS], "stop", {}, [5, 6]),
        ([5, 6], "stop", {}, [5, 6]),
        ([EOS], "stop", {}, []),
        ([], "stop", {}, []),
        ([5, 6, EOS], "stop", {"keep_stop": True}, [5, 6, EOS]),
        ([5, EOS], "length", {"ignore_eos": True}, [5, EOS]),
        ([5, EOS, 7], "stop", {"ignore_eos": True, "stop_ids": [7]}, [5, EOS]),
        ([5, 6, 7], "stop", {"stop_sequences": [[7], [6, 7], [4, 5, 6, 7]]}, [5]),
        ([5, 6, 7], "stop", {"stop_sequences": [[6, 7]], "keep_stop": True}, [5, 6, 7]),
        ([5, 6, EOS], "stop", {"beam_width": 2}, [5, 6]),
    ],
)
def test_stop_tokens_are_trimmed(finish, ids, reason, sampling, expected):
    result = finish(ids, reason, **sampling)
    assert (result["output_ids"], result["finish_reason"]) == (expected, reason)
    assert "output_text" not in result


@pytest.mark.parametrize("keep_stop", [False, True])
@pytest.mark.parametrize("include_prompt", [False, True])
def test_a_stop_string_cuts_an_answer_that_ran_on(finish, tokenizer, keep_stop, include_prompt):
    ids = tokenizer.encode(["bade kilo mumu kilo"], is_chat=True)[0]
    output = {"text": True, "include_prompt": include_prompt}
    result = finish(ids, "length", output, stop=["mumu", "ilo m"], keep_stop=keep_stop)
    prompt = [50, 51] if include_prompt else []
    assert result["output_text"] == tokenizer.decode([prompt])[0] + ("bade kilo m" if keep_stop else "bade k")
    assert result["output_ids"] == prompt + ids[: result["num_output_tokens"]]
    assert (result["finish_reason"], result["num_prompt_tokens"]) == ("stop", 2)
    assert 0 < result["num_output_tokens"] < len(ids)


@pytest.mark.parametrize("keep_stop", [False, True])
def test_stop_strings_against_a_slow_search(tokenizer, keep_stop):
    random = np.random.default_rng(0)
    for _ in range(300):
        text = "".join(random.choice(["ba", "de", " ", "k", "é", "😀", "\n"], random.integers(3, 60)))
        stops = [text[start : start + random.integers(1, 5)] for start in random.integers(0, len(text), 2)]
        ids = tokenizer.encode([text], is_chat=True)[0]
        prefixes = tokenizer.decode([ids[:count] for count in range(len(ids) + 1)])
        end = next(end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
        if keep_stop:
            expected = min(n for n, prefix in enumerate(prefixes) if prefix.startswith(text[:end])), end
        else:
            start = end - max(len(stop) for stop in stops if text[:end].endswith(stop))
            expected = max(n for n, prefix in enumerate(prefixes) if text[:start].startswith(prefix)), start
        assert cut_at_stop_string(ids, text, Sampling(stop=stops, keep_stop=keep_stop), tokenizer) == expected


def test_each_row_ends_by_its_own_options(tmp_path, tiny_model):
    columns = {"input_ids": [[5]] * 3, "ids": [[7], None, [7]], "keep": [False, None, True]}
    sampling = {"stop_ids": {"column": "ids"}, "keep_stop": {"column": "keep"}}
    job = make_job(write_parquet(tmp_path / "a.parquet", columns), tiny_model, sampling=sampling)
    results = run_table(job, lambda request: [{"output_ids": [6, 7], "finish_reason": "stop"}])
    assert results["output_ids"].to_pylist() == [[6], [6, 7], [6, 7]]


def test_a_failed_row_has_every_sample_and_keeps_its_input(tmp_path, tiny_model):
    def answer(request):
        if request.row == 2:
            return [{"finish_reason": "error", "error_code": "timeout", "error": "slow"}]
        return [{"output_ids": [50 + sample], "finish_reason": "length", "logprobs": [-1]} for sample in range(2)]

    path = write_parquet(tmp_path / "a.parquet", {"text": ["ba", None, "de", "ki"]})
    job = make_job(path, tiny_model, sampling={"n": 2, "temperature": 1, "logprobs": True})
    results = run_table(job, answer).to_pydict()
    assert (results["row"], results["sample"]) == ([0, 0, 1, 1, 2, 2, 3, 3], [0, 1] * 4)
    assert results["error_code"][::2] == results["error_code"][1::2] == [None, "null_prompt", "timeout", None]
    assert results["text"][1::2] == ["ba", None, "de", "ki"]
    assert results["output_ids"] == [[50], [51], None, None, None, None, [50], [51]]
    for name in ("output_text", "logprobs", "cumulative_logprob"):
        assert [value is None for value in results[name]] == [False] * 2 + [True] * 4 + [False] * 2


def test_clashing_names_get_a_prefix_until_they_are_free(tmp_path, tiny_model):
    columns = {"input_ids": [[5]], "row": ["a"], "source_row": ["b"], "logprobs": ["c"], "prompt": ["d"]}
    path = write_parquet(tmp_path / "a.parquet", columns)
    result = run_table(make_job(path, tiny_model)).to_pylist()[0]
    carried = {"source_source_row": "a", "source_row": "b", "source_logprobs": "c", "prompt": "d"}
    assert result.items() >= {"row": 0, **carried}.items() and "logprobs" not in result
    narrowed = run_table(make_job(path, tiny_model, output={"columns": ["row"]}))
    assert narrowed.column_names[-2:] == ["num_output_tokens", "source_source_row"]


def test_metadata_says_what_the_numbers_are(tmp_path, tiny_model):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[5]]})

    def metadata(**sections):
        return run_table(make_job(path, tiny_model, **sections)).schema.metadata

    assert not metadata()
    assert metadata(sampling={"logprobs": True}) == {b"tokenmill.logprobs": b"raw"}
    assert metadata(sampling={"logprobs": True, "tempered_logprobs": True}) == {b"tokenmill.logprobs": b"tempered"}
    assert metadata(engine={"weights": "random"}) == {b"tokenmill.weights": b"random"}


def test_a_large_carried_column_is_not_copied_for_each_sample_nor_pinned_by_a_slow_row(tmp_path, tiny_model):
    columns = {"input_ids": [[5]] * 16, "blob": [bytes([row]) * 2**20 for row in range(16)]}
    job = make_job(write_parquet(tmp_path / "a.parquet", columns), tiny_model, sampling={"n": 64, "temperature": 1})
    dataset, model = open_dataset(job), locate_model(job.engine)
    finisher, before = Finisher(job, dataset.layout, model), pa.total_allocated_bytes()
    finisher.hold(Preparer(job, dataset.layout, model, LIMITS).prepare(next(dataset.windows())))
    lines = [
        {"row": row, "sample": n, "output_ids": [], "finish_reason": "stop"} for row in range(15) for n in range(64)
    ]
    pieces = list(finisher.finish(pack_completions(lines, completion_schema(job.sampling))))
    assert pa.total_allocated_bytes() - before < 20 * 2**20
    assert [piece.results["blob"][63].as_py() for piece in pieces] == columns["blob"][:15]
    assert finisher.held_bytes < 3 * 2**20


def test_results_open_everywhere_and_feed_the_next_job(tmp_path, tiny_model):
    import datasets
    import duckdb
    import pandas as pd
    import polars as pl

    rows = {
        "text": ["ba de", None, "ki " * 600],
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "nested": [{"tags": ["x"], "day": datetime.date(2024, 1, 2)}, None, {"tags": [], "day": None}],
        "price": [decimal.Decimal("1.50")] * 3,
        "nothing": [None] * 3,
    }
    engine = {"model": tiny_model, "backend": ECHO}
    sampling = {"n": 2, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    job = write_job(tmp_path / "a", pa.table(rows), engine=engine, sampling=sampling, max_error_rate=1)
    tokenmill("run", job, "--set", "input.too_long=keep_end")
    out = tmp_path / "a/out"
    assert read_stats(out)["truncated_rows"] == 1

    names, pattern = pq.read_table(out / "data").column_names, f"{out}/data/*.parquet"
    loaded = datasets.Dataset.from_parquet(pattern, cache_dir=str(tmp_path / "cache"))
    for table in (
        pl.read_parquet(pattern).to_arrow(),
        duckdb.read_parquet(pattern).to_arrow_table(),
        loaded.data.table,
    ):
        assert table.column_names == names
        assert table.sort_by([("row", "ascending"), ("sample", "ascending")]).to_pylist() == read_rows(out)
    assert pd.read_parquet(out / "data").shape == (6, len(names))

    chained = run_table(make_job(out, tiny_model, input={"column": "output_ids"})).to_pylist()
    assert sorted((line["source_row"], line["source_sample"], line["output_ids"]) for line in chained) == [
        (line["row"], line["sample"], line["output_ids"]) for line in read_rows(out)
    ]
    (out / "_SUCCESS").unlink()
    assert "is unfinished" in tokenmill("check", job, f"--set=input.path={out}", "--set=output.path=b", status=2)
