"""The output folder as `tokenmill run` leaves it."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import psutil
import pyarrow as pa

from support.jobs import (
    ECHO,
    UNUSED_ID,
    assert_echoed,
    finish,
    random_prompts,
    read_rows,
    read_stats,
    start_tokenmill,
    tokenmill,
    wait_until,
    write_job,
)
from tokenmill.store.claim import live_owner
from tokenmill.store.folder import OutputFolder
from tokenmill.store.progress import read_progress

MANUAL = Path(__file__).parents[2] / "docs/results.md"


def test_stats_agree_with_the_parts_after_a_kill(tmp_path, gate):
    echo = {"rows_per_step": 2, "step_seconds": 0.05}
    job = write_job(tmp_path, 200, echo=echo, engine={"backend": gate.before(ECHO)}, output={"commit_seconds": 0.1})
    out = OutputFolder(tmp_path / "out")
    run = start_tokenmill("run", job)
    processes = [psutil.Process(run.pid)]
    try:
        wait_until(lambda: out.parts() and read_progress(out))
        processes += processes[0].children(recursive=True)
        for process in processes:
            process.suspend()
        status = json.loads(tokenmill("status", out.path, "--json"))
        assert (status["state"], status["total_rows"], len(status["replicas"])) == ("running", 200, 1)
        assert "in use" in tokenmill("run", job, "--overwrite", status=2)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    finish(run, status=None)
    wait_until(lambda: not live_owner(out))
    survived = len(read_rows(out.path))
    assert "sampling.seed was 0 and is now 1" in tokenmill("run", job, "--set", "sampling.seed=1", status=2)

    gate.open()
    tokenmill("run", job, "--set", "replicas=2")
    assert_echoed(out.path, 200)
    stats, lines = read_stats(out.path), read_rows(out.path)
    assert [(each["outcome"], each["rows"]) for each in stats["attempts"]] == [
        ("killed", survived),
        ("complete", 200 - survived),
    ]
    replicas = [replica for attempt in stats["attempts"] for replica in attempt["replicas"]]
    for name in ("prompt_tokens", "output_tokens"):
        assert stats[name] == sum(line[f"num_{name}"] for line in lines) == sum(each[name] for each in replicas)
    assert stats["attempts"][1]["repeated_rows"] == 0
    assert stats["output_tokens"] / stats["wall_seconds"] < stats["output_tokens_per_second"] < 2 * 16 / 0.05


def test_the_manual_on_a_job_with_an_error_row_and_a_truncated_one(tmp_path, monkeypatch, capsys):
    prompts = [*random_prompts(8), [UNUSED_ID + 1], [5] * 600]
    job = write_job(tmp_path, prompts, max_error_rate=0.5, input={"too_long": "keep_end"})
    summary = tokenmill("run", job)
    assert "10 of 10, 1 error" in summary and "1 prompt had to be truncated" in summary
    monkeypatch.chdir(tmp_path)
    (commands,), (program,) = (
        re.findall(rf"```{kind}\n(.*?)```", MANUAL.read_text(), re.S) for kind in ("sh", "python")
    )
    for line in commands.splitlines():
        tokenmill(*shlex.split(line, comments=True)[1:])
    exec(program)
    assert len(capsys.readouterr().out.splitlines()) == 10 + 1

    tokenmill("run", job, "--retry-errors")
    stats = read_stats(tmp_path / "out")
    assert ([each["rows"] for each in stats["attempts"]], stats["truncated_rows"]) == ([9, 1], 1)
    assert [key for key in stats if f"`{key}`" not in MANUAL.read_text()] == []


def test_a_chat_template_prints_the_same_time_in_every_attempt(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%c %f') }} {{ messages[0].content }}")
    rows = pa.table({"messages": [[{"role": "user", "content": "ba"}]] * 2})
    job = write_job(tmp_path, rows, engine={"model": model, "backend": ECHO}, output={"include_prompt": True})

    def prompts(*arguments):
        tokenmill("run", job, *arguments)
        return [line["output_ids"][: line["num_prompt_tokens"]] for line in read_rows(tmp_path / "out")]

    (first,) = prompts("--set", "input.limit=1")
    assert prompts() == [first, first]
    assert first not in prompts("--overwrite")
