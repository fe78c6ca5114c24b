"""The Python API, as its page describes it."""

import random
import re
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

import tokenmill
from support.executors import answer, read_traces
from support.jobs import ECHO, UNUSED_ID, environment, random_prompts, write_bare_model, write_job
from support.models import SMOLLM, TINY_EOS_ID, TINY_VOCAB_SIZE
from tokenmill.launch.supervisor import Ranks, supervise
from tokenmill.runtime.options import RunOptions, Warmup

PAGE = Path(__file__).parents[2] / "docs" / "python-api.md"


@pytest.fixture(autouse=True)
def importable_support(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])


def test_importing_the_package_imports_nothing_heavy_and_every_name_resolves():
    code = "import sys, tokenmill; print(*{'numpy', 'pyarrow', 'pydantic'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
    assert [getattr(tokenmill, name).__name__ for name in tokenmill.__all__] == tokenmill.__all__


def test_run_takes_a_mapping_and_returns_the_stats(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    stats = tokenmill.run(yaml.safe_load(write_job(tmp_path, 30).read_text()), ["sampling.max_tokens=3"], quiet=True)
    assert (stats["rows"], stats["output_tokens"]) == (30, 90)
    assert [result.source["input_ids"] for result in tokenmill.read_results("out")] == random_prompts(30)
    assert capfd.readouterr() == ("", "")


def test_other_outcomes_are_typed_exceptions_with_the_stats(tmp_path):
    job = write_job(tmp_path, [[5], []])
    with pytest.raises(tokenmill.TooManyErrorRows) as raised:
        tokenmill.run(tokenmill.load_job(job))
    assert raised.value.stats["error_rows"] == 1
    with pytest.raises(tokenmill.InvalidJob, match="Did you mean max_tokens"):
        tokenmill.run(job, ["sampling.max_token=1"])


def test_a_ctrl_c_that_comes_as_the_job_ends_still_stops_the_caller(tmp_path, monkeypatch):
    """Or a script, or `tune`, would go on to its next job."""
    watch = Ranks.watch

    def watch_and_interrupt(*arguments):
        outcome = watch(*arguments)
        signal.raise_signal(signal.SIGINT)
        return outcome

    monkeypatch.setattr(Ranks, "watch", watch_and_interrupt)
    with pytest.raises(tokenmill.StoppedEarly) as raised:
        tokenmill.run(write_job(tmp_path, 5))
    assert raised.value.stats["complete"]


def test_a_warm_up_and_streaming_leave_no_trace_in_the_figures(tmp_path):
    job = tokenmill.load_job(write_job(tmp_path, 20, echo={"folder": tmp_path}))
    stats = supervise(job, RunOptions(streaming=True, warmup=Warmup(rows=7, prompt_tokens=9, max_tokens=4)))
    ((warm_up, *_),) = read_traces(tmp_path)
    assert len(warm_up["rows"]) == 7
    assert (stats["rows"], stats["output_tokens"], stats["counters"]["generated_tokens"]) == (20, 160, 160)


@pytest.fixture(scope="module")
def executor(quick_model):
    varying = ["stop", "stop_ids", "stop_sequences", "keep_stop", "seed", "n"]
    engine = {"model": str(quick_model), "backend": "builtin", "device": "cpu"}
    with tokenmill.open_executor(engine, {"temperature": 1.0, "max_tokens": 30}, varying=varying) as executor:
        yield executor


def test_generate_takes_text_ids_and_messages_and_a_bad_prompt_harms_no_other(executor):
    prompts = ["bada", np.array([1, 40, 41]), [{"role": "user", "content": "gogo"}], [9999], ""]
    results = executor.generate(prompts, max_tokens=4)
    assert [result.error_code for result in results] == [None, None, None, "bad_token_id", "empty_prompt"]
    assert results[1].num_prompt_tokens == 3 and all(len(result.output_ids) <= 4 for result in results[:3])


def test_streamed_pieces_add_up_to_the_results_whatever_stops_them(executor):
    rng = random.Random(0)
    for _ in range(30):
        ids = rng.sample(range(3, TINY_VOCAB_SIZE), 60)
        stops = rng.choice(
            [
                {"stop": ["a", "o b", "ig"]},
                {"stop_ids": ids},
                {"stop_sequences": [[ids[0], TINY_EOS_ID], *zip(ids)]},
                {},
            ]
        )
        executor.submit(["bada gomi"], n=2, keep_stop=rng.random() < 0.3, **stops)
    pieces, results = defaultdict(list), []
    for event in executor.stream():
        if isinstance(event, tokenmill.Tokens):
            pieces[event.row, event.sample].append(event)
        else:
            own = pieces.pop((event.row, event.sample), [])
            assert [token for piece in own for token in piece.ids] == event.output_ids
            assert "".join(piece.text for piece in own) == event.output_text
            results.append((event.finish_reason, len(own)))
    assert len(results) == 60 and not pieces
    assert {reason for reason, _ in results} == {"stop", "length"} and max(count for _, count in results) > 5


def test_a_cancelled_row_falls_silent(executor):
    cancelled, kept = executor.submit(["bada", "gomi"])
    next(executor.stream())
    executor.cancel([cancelled])
    assert {event.row for event in executor.stream()} == {kept}


@pytest.mark.parametrize(
    ("prompts", "options", "remedy"),
    [("text", {}, "list of prompts"), (["a"], {"top_k": 3}, "varying"), (["a"], {"n": 0}, "greater than or equal")],
)
def test_a_mistake_in_a_call_is_named(executor, prompts, options, remedy):
    with pytest.raises(tokenmill.InvalidJob, match=remedy):
        executor.submit(prompts, **options)


def test_an_executor_of_ones_own_with_no_tokenizer_and_its_death(tmp_path):
    engine = {"model": str(write_bare_model(tmp_path)), "backend": ECHO, "options": {"poison_id": UNUSED_ID}}
    with tokenmill.open_executor(engine, {"max_tokens": 5}) as executor:
        (result,) = executor.generate([[7, 8]])
        assert result.output_ids == answer([7, 8], 0, max_tokens=5, vocab_size=TINY_VOCAB_SIZE)
        with pytest.raises(tokenmill.JobFailed, match="SIGKILL"):
            executor.generate([[UNUSED_ID]])


def test_prompts_and_options_may_come_straight_from_arrow_and_numpy(tmp_path):
    with tokenmill.open_executor(
        {"model": str(write_bare_model(tmp_path)), "backend": ECHO}, varying="seed"
    ) as executor:
        (result,) = executor.generate(pa.chunked_array([[[7, 8]]]), max_tokens=np.int32(3), seed=np.int64(9))
    assert result.output_ids == answer([7, 8], 0, max_tokens=3, vocab_size=TINY_VOCAB_SIZE, seed=9)


def test_the_examples_on_the_page_run(tmp_path, quick_model):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)).replace(SMOLLM, str(quick_model))
    code += "import sys; assert not {'torch', 'mpi4py.MPI'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True, timeout=300)
    assert "Name a colour." in printed and len(tokenmill.read_results(tmp_path / "out" / "answers")) == 2


def test_the_executor_on_the_page_runs_a_job_from_a_thread_and_then_another(tmp_path, monkeypatch):
    (code,) = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.S)
    (tmp_path / "mirror.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path, [[5, 6, 7], [8]], engine={"backend": "mirror:Mirror"})
    with ThreadPoolExecutor() as threads:
        assert threads.submit(tokenmill.run, job).result()["rows"] == 2
    tokenmill.run(job, ["sampling.max_tokens=2"], overwrite=True)
    assert [result.output_ids for result in tokenmill.read_results("out")] == [[7, 6], [8]]
