"""Whole rollout jobs, on an executor that answers at once."""

import json
import re
import textwrap

import pyarrow as pa
import pytest

from support.executors import answer
from support.jobs import UNUSED_ID, random_prompts, read_rows, read_stats, tokenmill, write_job
from support.models import TINY_VOCAB_SIZE
from support.resumes import SENSITIVE
from tokenmill import export_results, read_results
from tokenmill.errors import InvalidJob
from tokenmill.store.folder import OutputFolder
from tokenmill.store.verify import verify_output


def run_acts(folder, acts, **settings):
    """Returns what was printed, and the line of each act."""
    prompts = [
        [UNUSED_ID] if act == "poison" else ids for act, ids in zip(acts, random_prompts(len(acts)), strict=True)
    ]
    job = write_job(
        folder,
        pa.table({"act": acts, "input_ids": prompts, "ids": range(len(acts))}),
        rollout="support.rollouts:misbehave",
        rollout_timeout_seconds=1,
        rollout_max_calls=5,
        max_error_rate=1,
        **settings,
    )
    printed = tokenmill("run", job)
    lines = read_rows(folder / "out")
    assert [line["source_ids"] for line in lines] == list(range(len(acts)))
    for line in lines:
        if line["act"] in ("", "queue"):
            assert (line["finish_reason"], line["num_calls"], len(line["ids"])) == ("stop", 2, 8), line
    return printed, {line["act"]: line for line in lines}


def test_a_function_that_misbehaves_costs_only_its_row(tmp_path):
    failures = {
        "raise": ("rollout_error", r"ValueError: api_key=*** is wrong, at rollouts.py:"),
        "exit": ("rollout_error", "SystemExit: 3, at rollouts.py:"),
        "wrong type": ("bad_record", "Turn.ids should be a list, not '7'"),
        "bad call": ("bad_token_id", "token 0 is 1000000"),
        "call for ever": ("too_many_calls", "more than 5 calls"),
        "wait": ("rollout_timeout", "it waited for 1 s"),
        "loop": ("rollout_timeout", "it ran for 1 s"),
        "thread": ("rollout_timeout", "it waited for 1 s"),
    }
    acts = ["", *failures, "caught call", "leave a call", *["queue"] * 15, ""]
    printed, lines = run_acts(tmp_path, acts)
    for act, (code, message) in failures.items():
        assert (lines[act]["error_code"], lines[act]["ids"]) == (code, None) and message in lines[act]["error"]
    assert all(lines[act]["error"].endswith("in misbehave") for act in ("raise", "bad call", "wait", "loop"))
    assert lines["caught call"]["ids"] == [len("empty_prompt")]
    assert (lines["leave a call"]["finish_reason"], lines["leave a call"]["num_output_tokens"]) == ("dropped", 16)
    assert "the first error row is row" in printed and "still running. Restarting it" in printed

    # Every token counts, those of failed rows too, and the new worker's rows asked the engine nothing twice.
    out, stats = tmp_path / "out", read_stats(tmp_path / "out")
    assert stats["output_tokens"] == stats["counters"]["generated_tokens"] == 8 * (len(acts) + 17 + 4 + 1)
    assert (stats["repeated_rows"], stats["finish_reasons"]["dropped"]) == (0, 1)
    assert verify_output(OutputFolder(out))[1] == []
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*") if path.is_file())

    results = read_results(out)
    assert [result.source["act"] for result in results] == [act for act in acts if act != "leave a call"]
    assert len(results) == len(read_results(out, dropped=True).table()) - 1 == len(acts) - 1
    export_results(out, tmp_path / "kept.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "kept.jsonl").read_text().splitlines()]
    assert [line["ids"] and {"ids": line["ids"]} for line in exported] == [result.record for result in results]


@pytest.mark.slow
def test_a_row_that_ends_its_worker_or_its_engine_costs_only_itself(tmp_path):
    acts = ["", "crash", "", "native loop", "loop and catch", "poison", *[""] * 20]
    _, lines = run_acts(tmp_path, acts, echo={"poison_id": UNUSED_ID, "rows_per_step": 1})
    assert {act: line["error_code"] for act, line in lines.items() if act} == {
        "crash": "rollout_crash",
        "native loop": "rollout_timeout",
        "loop and catch": "rollout_timeout",
        "poison": "engine_crash",
    }
    assert "Segmentation fault" in lines["crash"]["error"]


def test_a_truncated_call_is_counted_and_runs_again_and_records_are_not_taken_for_answers(tmp_path):
    rows = pa.table({"input_ids": [[5] * 4, [6] * 40], "messages": [[{"role": "user", "content": "Hi"}]] * 2})
    settings = {"input": {"too_long": "keep_end"}, "engine": {"backend": SENSITIVE, "kv_tokens": 20}}
    job, out = write_job(tmp_path, rows, rollout="support.rollouts:like_a_plain_job", **settings), tmp_path / "out"
    (tmp_path / "model/model.safetensors").touch()
    tokenmill("run", job)
    assert (read_stats(out)["truncated_rows"], read_stats(out)["identical_answers"]) == (1, None)
    for style, cause in [("sft", "a field `messages`"), ("openai-batch", "a rollout's records")]:
        with pytest.raises(InvalidJob, match=cause):
            export_results(out, tmp_path / "all.jsonl", style=style)

    assert "running 1 of the 2 finished rows again" in tokenmill("run", job, "--set", "engine.kv_tokens=64")
    assert [line["num_prompt_tokens"] for line in read_rows(out)] == [3 + 4, 3 + 40]


def test_a_job_runs_its_own_modules_and_is_known_by_them(tmp_path):
    code = """
        from dataclasses import dataclass
        from pathlib import Path

        @dataclass
        class Line:
            ids: list[int]
            note: str

        async def run(row, llm) -> list[Line]:
            from helpers.sizes import SAMPLES
            results = await llm.generate(row["input_ids"], n=SAMPLES, temperature=1)
            return [Line(each.output_ids, Path(__file__).with_name("note.txt").read_text()) for each in results]
    """
    job = write_job(tmp_path, 5, rollout="my-rollout.py:run")
    (tmp_path / "my-rollout.py").write_text(textwrap.dedent(code))
    (tmp_path / "note.txt").write_text("beside")
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/sizes.py").write_text("SAMPLES = 2")
    tokenmill("run", job)
    lines = read_rows(tmp_path / "out")
    assert [(line["row"], line["sample"], line["note"]) for line in lines] == [
        (row, sample, "beside") for row in range(5) for sample in range(2)
    ]
    for line in lines:  # as in a plain job
        place = line["input_ids"], line["row"], line["sample"]
        assert line["ids"] == answer(*place, max_tokens=8, vocab_size=TINY_VOCAB_SIZE)

    (tmp_path / "helpers/sizes.py").write_text("SAMPLES = 3")
    printed = tokenmill("check", job)
    assert "helpers.sizes" in printed


@pytest.mark.slow
def test_a_function_that_always_fails_stops_the_job(tmp_path):
    job = write_job(tmp_path, 5000, rollout="support.rollouts:misbehave")
    assert "first 1,000 rows" in (printed := tokenmill("run", job, status=1)) and "KeyError: 'act'" in printed


def test_one_engine_generates_and_scores(tmp_path, quick_model):
    engine = {"model": quick_model, "backend": "builtin", "device": "cpu"}
    tokenmill("run", write_job(tmp_path, 4, rollout="support.rollouts:score_own_answer", engine=engine), timeout=300)
    for record in (result.record for result in read_results(tmp_path / "out")):
        assert record["scored"] == pytest.approx(record["generated"], abs=1e-4) and record["other"] < 0
        question, reply = record["messages"]
        assert question["content"] == "bada" and re.fullmatch("(ki|lo){3}", reply["content"])
