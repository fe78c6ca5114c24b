"""A finished folder holds what one fresh run of its present job would give, or the change is refused by name."""

import json
import logging
import os
import random
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import store
from support.executors import Echo
from support.jobs import finish, random_prompts, read_rows, start_tokenmill, tokenmill, wait_until, write_job
from support.resumes import SENSITIVE, Sensitive, digested, run_here  # noqa: F401
from tokenmill.cluster.gpus import Gpu
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.launch.slurm.submit import prepare_submission
from tokenmill.report.status import read_status
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.files import FileChanged, TrackedFile
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import read_manifest
from tokenmill.store.verify import verify_output
from tokenmill.store.writer import PartWriter
from tokenmill.tools.check.findings import check_job

LARGE = 5 << 20


def write_input(path, ids, **columns):
    """Whole or not at all, and always of the same size for the same rows."""
    prompts = [random_prompts(1, seed=number)[0] * (1 + number % 3) for number in ids]
    table, draft = pa.table({"input_ids": prompts, "id": list(ids), **columns}), path.with_name(".draft")
    if path.suffix == ".parquet":
        pq.write_table(table, draft, compression="none", use_dictionary=False)
    elif path.suffix == ".jsonl":
        draft.write_text("".join(json.dumps(line) + "\n" for line in table.to_pylist()))
    else:
        table.to_pandas().assign(input_ids=list(map(json.dumps, prompts))).to_csv(draft, index=False)
    draft.replace(path)


def make_job(folder, num_files=2, rows_per_file=20, weights=b"weights", **sections):
    engine = {"backend": SENSITIVE, "max_sequence_tokens": 32} | sections.pop("engine", {})
    job = write_job(folder, 1, input={"path": "in"} | sections.pop("input", {}), engine=engine, **sections)
    (folder / "model/model.safetensors").write_bytes(weights)
    (folder / "in").mkdir()
    for number in range(num_files):
        write_input(folder / f"in/m{number}.parquet", range(number * rows_per_file, (number + 1) * rows_per_file))
    return job


def fresh_rows(job, *overrides):
    out = job.parent / "fresh"
    shutil.rmtree(out, ignore_errors=True)
    run_here(job, *overrides, f"output.path={out}")
    return read_rows(out)


def edit(path, old, new, keep_time=False):
    """In place, and to the same size."""
    stat, content = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.seek(content.index(old))
        file.write(new)
    if keep_time:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def assert_refused(job, *overrides, named):
    before = store.snapshot(job.parent / "out")
    with pytest.raises(InvalidJob, match=named):
        run_here(job, *overrides)
    assert store.snapshot(job.parent / "out") == before


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_an_edit_of_the_same_size_in_a_large_input_file(tmp_path, kind):
    job, path = make_job(tmp_path, num_files=0), tmp_path / f"in/rows.{kind}"
    write_input(path, range(40), note=[f"label {row:02} " + "x" * (LARGE // 40) for row in range(40)])
    run_here(job, "input.limit=20")
    edit(path, b"label 11", b"label 12", keep_time=True)
    assert_refused(job, named=f"input file rows.{kind} has changed")
    edit(path, b"label 12", b"label 11")
    assert run_here(job) == list(range(20, 40))


def test_an_edit_of_one_layer_of_the_weights(tmp_path):
    job = make_job(tmp_path, weights=bytes(LARGE // 10) + b"layer" + bytes(LARGE))
    run_here(job, "input.limit=20")
    edit(tmp_path / "model/model.safetensors", b"layer", b"LAYER", keep_time=True)
    assert_refused(job, named="model file model.safetensors has changed")


@pytest.mark.parametrize("changed", ["in/m1.parquet", "model/model.safetensors"])
def test_a_file_that_is_replaced_during_a_run_stops_it(tmp_path, changed):
    """A window holds a few rows, so most of the input is still unread."""
    settings = {"input": {"window_mb": 0.002}, "output": {"commit_seconds": 0.1}, "max_error_rate": 1}
    job = make_job(tmp_path, 3, 100, echo={"rows_per_step": 2, "step_seconds": 0.05}, **settings)
    out, path = OutputFolder(tmp_path / "out"), tmp_path / changed
    run, original = start_tokenmill("run", job, "--set", "engine.max_batch_size=2"), path.read_bytes()
    wait_until(out.parts)
    if path.suffix == ".parquet":
        write_input(path, range(199, 99, -1))
    else:
        path.write_bytes(b"WEIGHTS")
    assert f"{path} changed while the job ran" in finish(run, status=1)
    assert not out.success.exists()

    path.write_bytes(original)
    assert 0 < len(run_here(job, "input.window_mb=1")) < 300
    assert read_rows(out.path) == fresh_rows(job, "input.window_mb=1")


def test_a_file_that_changes_after_its_last_row_was_read_leaves_no_success(tmp_path, gate):
    job = make_job(tmp_path, echo={"folder": tmp_path}, engine={"backend": gate.before(SENSITIVE)}, max_error_rate=1)
    run = start_tokenmill("run", job)
    wait_until(lambda: list(tmp_path.glob("trace-*")))
    (tmp_path / "in/m0.parquet").unlink()
    gate.open()
    assert "m0.parquet was removed while the job ran" in finish(run, status=1)
    assert not (tmp_path / "out/_SUCCESS").exists() and read_status(OutputFolder(tmp_path / "out")).state == "failed"


def test_a_rank_commits_nothing_once_the_weights_have_changed(tmp_path):
    """It does not wait for the coordinator to notice, which may be on another node."""
    (weights := tmp_path / "weights").write_bytes(b"weights")
    with store.attempt_on(tmp_path / "out", 2) as attempt:
        output = store.make_job(tmp_path / "out").output
        writer = PartWriter(attempt.staging(0), store.SCHEMA, output, [TrackedFile.local("weights", weights)])
        weights.chmod(0o600)
        store.commit(writer, store.results([0]))
        weights.write_bytes(b"WEIGHTS")
        with pytest.raises(FileChanged):
            store.commit(writer, store.results([1]))
    assert store.stored_lines(tmp_path / "out") == store.result_lines([0])


def test_each_file_is_read_once_for_its_digest_and_again_only_if_it_was_touched(tmp_path, digested):
    job = make_job(tmp_path / "first", 3)
    run_here(job, "input.limit=30")
    assert sorted(digested) == ["m0.parquet", "m1.parquet", "model file config.json", "model file model.safetensors"]
    digested.clear()
    (job.parent / "in/m0.parquet").touch()
    run_here(job, "input.limit=35")
    run_here(job, "input.limit=40")
    assert digested == ["m0.parquet"]

    copy = shutil.copytree(job.parent, tmp_path / "copy", copy_function=shutil.copy) / "job.yaml"
    assert run_here(copy, f"engine.model={copy.parent / 'model'}") == list(range(40, 60))


def test_a_run_does_not_wait_for_digests_and_without_one_a_touched_file_counts_as_changed(tmp_path, monkeypatch):
    job, disk = make_job(tmp_path), threading.Event()
    monkeypatch.setattr(TrackedFile, "take_digest", lambda *arguments: disk.wait())
    monkeypatch.setattr("tokenmill.store.attempt._LAST_DIGESTS_SECONDS", 0)
    try:
        assert len(run_here(job, "input.limit=5")) == 5
        (tmp_path / "in/m0.parquet").chmod(0o600)
        assert len(run_here(job, "input.limit=10")) == 5
        (tmp_path / "in/m0.parquet").touch()
        assert_refused(job, named="m0.parquet was changed, touched or copied before the job had read all of it")
    finally:
        disk.set()


def test_new_input_files_are_appended(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    job = make_job(tmp_path)
    run_here(job)
    write_input(tmp_path / "in/a.parquet", range(40, 45))
    assert run_here(job) == list(range(40, 45))
    assert "rows to append: 5, from the new input in a.parquet" in caplog.text

    (tmp_path / "another").mkdir()  # with this, the first files are called in/m0.parquet and so on
    write_input(tmp_path / "another/m0.parquet", range(45, 50))
    both = f"input.path=[{tmp_path / 'in'}, {tmp_path / 'another'}]"
    assert run_here(job, both) == list(range(45, 50))
    assert [(line["row"], line["id"]) for line in read_rows(tmp_path / "out")] == [(row, row) for row in range(50)]

    write_input(tmp_path / "in/b.parquet", range(50, 55), topic=list("abcde"))
    assert_refused(job, both, named="output columns was")
    (tmp_path / "in/b.parquet").unlink()
    assert_refused(job, named="input file another/m0.parquet is gone|input file in/m0.parquet is gone")


def test_an_input_file_may_change_until_a_row_from_it_or_after_it_is_committed(tmp_path):
    job = make_job(tmp_path, 3)
    run_here(job, "input.limit=20")
    run_here(job, killed_after=0)
    write_input(tmp_path / "in/m1.parquet", range(70, 75))
    assert run_here(job) == list(range(20, 45))
    assert read_rows(tmp_path / "out") == fresh_rows(job)
    write_input(tmp_path / "in/m1.parquet", range(70, 76))
    assert_refused(job, named="job:\n  input file m1.parquet has changed\nChoose")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], "sampling.max_tokens=12"),
        (["input.too_long=keep_end"], "sampling.max_tokens=12"),
        (["sampling.n=3", "sampling.temperature=1"], "sampling.max_tokens=12"),
        ([], "engine.max_sequence_tokens=48"),
        (["input.too_long=keep_start"], "engine.max_sequence_tokens=48"),
        (["sampling.max_tokens={column: id}"], "engine.max_sequence_tokens=48"),
        ([], "input.too_long=keep_end"),
        (["input.too_long=keep_end"], "input.too_long=keep_start"),
        (["input.too_long=keep_end"], "input.too_long=error"),
        (["engine.kv_tokens=20"], "engine.kv_tokens=28"),
        (["engine.kv_tokens=20", "input.too_long=keep_end"], "engine.kv_tokens=64"),
        (["input.max_row_mb=0.0001"], "input.max_row_mb=1"),
    ],
)
def test_a_changed_bound_runs_again_exactly_the_rows_that_it_affects(tmp_path, caplog, before, after):
    caplog.set_level(logging.INFO, "tokenmill")
    job, out = make_job(tmp_path), OutputFolder(tmp_path / "out")
    before = ["output.include_prompt=true", *before]
    run_here(job, *before)
    old, rerun, new = read_rows(out.path), run_here(job, *before, after), fresh_rows(job, *before, after)
    assert read_rows(out.path) == new
    assert rerun == sorted({line["row"] for line in old if line not in new}) and 0 < len(rerun) < 40
    assert f"running {len(rerun)} of the 40 finished rows again, as " in caplog.text
    assert after.partition("=")[0] in caplog.text
    assert run_here(job, *before, after) == []
    counts = [verify_output(each)[0].metrics.truncated_rows for each in (out, OutputFolder(tmp_path / "fresh"))]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("too_long", ["error", "keep_end"])
def test_a_larger_gpu_runs_again_the_rows_that_the_smaller_ones_cache_had_cut(tmp_path, too_long):
    job = make_job(tmp_path, input={"too_long": too_long}, engine={"max_sequence_tokens": 512})
    small, large = ((Gpu("0", "GPU-0", memory_gb=size),) for size in (24, 80))
    run_here(job, gpus=small)
    assert run_here(job, gpus=small) == []
    assert 0 < len(run_here(job, gpus=large)) < 40
    assert read_rows(tmp_path / "out") == fresh_rows(job)


def test_a_job_from_old_gpus_can_be_submitted_again_and_only_the_run_judges_its_dtype(tmp_path):
    job = make_job(tmp_path, slurm={"gpus_per_node": 1, "mpi": "pmix"})
    run_here(job, "input.limit=5", gpus=(Gpu("0", "GPU-0", capability=(7, 5)),))
    assert check_job(load_job(job))["output_problem"] is None
    prepare_submission(load_job(job), dry_run=False)
    with pytest.raises(InvalidJob, match="dtype was float16 and is now bfloat16"):
        run_here(job, gpus=(Gpu("0", "GPU-0", capability=(9, 0)),))


def test_a_larger_context_lengthens_answers_whose_budget_the_input_gives_unasked(tmp_path):
    job = make_job(tmp_path, num_files=0)
    job.write_text(job.read_text().replace("max_tokens: 8", "seed: 0"))
    pq.write_table(pa.table({"input_ids": random_prompts(9), "output_len": [400] * 9}), tmp_path / "in/a.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sensitive, "_complete", Echo._complete)  # whose answers never end
        run_here(job, "engine.max_sequence_tokens=300")
        assert len(run_here(job, "engine.max_sequence_tokens=500")) == 9


def test_a_real_run_redoes_what_its_loaded_cache_had_truncated(tmp_path):
    job = make_job(tmp_path, input={"too_long": "keep_end"}, engine={"kv_tokens": 20}, max_error_rate=1)
    tokenmill("run", job)
    assert run_here(job, "engine.kv_tokens=64")
    assert read_rows(tmp_path / "out") == fresh_rows(job, "engine.kv_tokens=64")


@pytest.mark.slow
def test_a_real_model_ends_as_a_fresh_run_after_each_change(tmp_path, tiny_model):
    sampling = {"max_tokens": 6, "temperature": 1, "n": 2, "stop_ids": list(range(3, 40))}
    engine = {"model": tiny_model, "device": "cpu", "kv_tokens": 32}
    prompts = [ids * 3 for ids in random_prompts(40)]
    job = write_job(
        tmp_path, prompts, engine=engine, sampling=sampling, input={"too_long": "keep_end"}, max_error_rate=1
    )
    tokenmill("run", job)
    for change in (
        ["--set", "sampling.max_tokens=9"],
        ["--set", "sampling.max_tokens=9", "--set", "engine.kv_tokens=512"],
    ):
        assert "finished rows again" in tokenmill("run", job, *change)
        tokenmill("run", job, *change, "--set", f"output.path={tmp_path / 'fresh'}", "--overwrite")
        assert read_rows(tmp_path / "out") == read_rows(tmp_path / "fresh") != []


def test_a_smaller_context_that_holds_every_answer_is_no_change(tmp_path):
    job = make_job(tmp_path, engine={"max_sequence_tokens": 512})
    run_here(job, "input.limit=30")
    assert run_here(job, "engine.max_sequence_tokens=70", "engine.kv_tokens=68") == list(range(30, 40))


def test_tuning_the_engine_runs_no_truncated_row_again(tmp_path):
    job = make_job(tmp_path, input={"too_long": "keep_end"})
    run_here(job)
    assert run_here(job, "engine.kv_fraction=0.5", "engine.max_batch_size=2", "sampling.timeout_seconds=5") == []


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ([], "sampling.max_tokens=7", "sampling.max_tokens was 8 and is now 7; it may only rise"),
        ([], "input.max_row_mb=1", "input.max_row_mb was 16.0 and is now 1.0; it may only rise"),
        ([], "engine.max_sequence_tokens=24", r"was 32 and is now 24; \d+ of the finished rows need more"),
        ([], "engine.kv_tokens=24", r"was unset and is now 24; \d+ of the finished rows need more"),
        (["sampling.beam_width=2"], "sampling.max_tokens=9", "any beam search"),
        (["sampling.beam_width=2"], "engine.max_sequence_tokens=64", "any beam search"),
    ],
)
def test_a_bound_that_costs_answers_or_whose_effect_does_not_show_is_refused(tmp_path, before, after, named):
    job = make_job(tmp_path)
    run_here(job, *before)
    assert_refused(job, *before, after, named=named)


def test_a_rollout_runs_again_only_error_rows(tmp_path):
    def attempt_with(max_tokens=4, **settings):
        job = store.make_job(tmp_path)
        sampling = job.sampling.model_copy(update={"max_tokens": max_tokens})
        job = job.model_copy(update={"rollout": "some.py:solve", "sampling": sampling, **settings})
        return begin_attempt(job, store.fingerprint_of(job, store.FINGERPRINT), 10, 1)

    lines = [line | {"error_code": "too_many_calls"} for line in store.result_lines([3], errors={3})]
    with attempt_with() as attempt:
        lines += store.result_lines(set(range(10)) - {3})
        store.commit(store.writer_for(attempt), pa.Table.from_pylist(lines, store.SCHEMA))
    for change, named in [({"max_tokens": 5}, "which of its calls"), ({"rollout_max_calls": 9}, "may only rise")]:
        with pytest.raises(InvalidJob, match=named), attempt_with(**change):
            pass
    with attempt_with(rollout_max_calls=2000) as attempt:
        assert store.missing_rows(attempt).tolist() == [3]


SETTINGS = {
    "sampling.max_tokens": [4, 8, 12, 20],
    "sampling.seed": [0, 0, 1],
    "engine.max_sequence_tokens": [16, 24, 32, 64],
    "engine.kv_tokens": [14, 22, 40, "null"],
    "engine.max_batch_size": [2, 8],
    "input.too_long": ["error", "keep_start", "keep_end"],
    "input.limit": [15, 30, "null"],
}


def change_something(rng, folder, settings):
    path = rng.choice(sorted((folder / "in").iterdir()))
    ids, kind = pq.read_table(path)["id"].to_pylist(), rng.choice(["setting"] * 6 + ["add"] * 2 + ["file"] * 3)
    if kind == "setting":
        name = rng.choice(list(SETTINGS))
        settings[name] = rng.choice(SETTINGS[name])
    elif kind == "add":
        write_input(folder / f"in/{rng.choice('amz')}{rng.randrange(10, 10**6)}.parquet", rng.sample(range(999), 4))
    else:
        rng.choice(
            [
                lambda: write_input(path, rng.sample(ids, len(ids))),
                lambda: write_input(path, [*ids, 1000]),
                lambda: write_input(path, ids),
                lambda: path.rename(path.with_stem(f"{rng.choice('amz')}{path.stem}")),
                lambda: (folder / "model/model.safetensors").write_bytes(rng.choice([b"weights", b"Weights"])),
            ]
        )()


def files_of(folder):
    return {path: path.read_bytes() for path in [*(folder / "in").iterdir(), folder / "model/model.safetensors"]}


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_any_history_is_refused_or_ends_as_a_fresh_run(tmp_path, seed):
    """A change that is refused is undone, and the history goes on."""
    rng, out = random.Random(seed), OutputFolder(tmp_path / "out")
    job, settings = make_job(tmp_path, 3, 8, output={"include_prompt": True}), {"sampling.max_tokens": 4}
    settings |= {"sampling.n": 1 + seed % 2, "sampling.temperature": 1}

    def overrides():
        return [f"{name}={value}" for name, value in settings.items()]

    for step in range(10):
        saved_files, saved_settings = files_of(tmp_path), dict(settings)
        for _ in range(rng.randint(1, 2)):
            change_something(rng, tmp_path, settings)
        killed_after = rng.choice([None, None, 0, 3, 10])
        try:
            run_here(job, *overrides(), killed_after=killed_after)
        except InvalidJob as error:
            assert "holds the results of a different job" in str(error)
            for path in files_of(tmp_path).keys() - saved_files.keys():
                path.unlink()
            for path, content in saved_files.items():
                if not path.exists() or path.read_bytes() != content:
                    path.write_bytes(content)
            settings, killed_after = saved_settings, None
            run_here(job, *overrides())
        if killed_after is None:
            manifest, ordered = read_manifest(out), tmp_path / f"ordered-{step}"
            ordered.mkdir()
            for number, file in enumerate(manifest.input_files):
                (ordered / f"{number:02}.parquet").symlink_to(file.path)
            assert len(manifest.input_files) == len(os.listdir(tmp_path / "in"))
            assert read_rows(out.path) == fresh_rows(job, *overrides(), f"input.path={ordered}")
            assert verify_output(out)[1] == []


def test_a_higher_limit_may_not_change_how_the_quotes_of_finished_rows_are_read(tmp_path, monkeypatch):
    """The scan for stray quotes ends at the limit. Until it has met a quote, either reading gives the same rows."""
    monkeypatch.setattr("tokenmill.inputs.dataset.MIN_SCANNED_ROWS", 1)
    job, notes = make_job(tmp_path, num_files=0), ["a", "b", '"c, d"', "e", "f", '"stray"', "g"]
    (tmp_path / "in/a.tsv").write_text("input_ids\tnote\n" + "".join(f"[5]\t{note}\n" for note in notes))
    run_here(job, "input.limit=2")
    assert run_here(job) == [2, 3, 4, 5, 6]
    run_here(job, "input.limit=4", overwrite=True)
    assert_refused(job, named="a.tsv has quotes that further rows show to be plain characters")
