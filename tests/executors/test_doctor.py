import re
from pathlib import Path

import pytest

from support.jobs import tokenmill, write_job
from support.slurm import open_mpi, slurm  # noqa: F401
from support.tensorrt import MEDUSA, write_engine
from tokenmill.cluster.mpi import find_mpi
from tokenmill.cluster.placement import Place
from tokenmill.job.load import load_job
from tokenmill.runtime.resolve import resolve
from tokenmill.tools.doctor import machine
from tokenmill.tools.doctor.trial import try_engine

DOCS = Path(__file__).parents[2] / "docs/backends.md"
TRIAL = ("engine", "greedy", "sampling", "long rows")


def verdicts(report):
    return {subject.strip(): verdict for verdict, subject in re.findall(r"^(ok|note|FAIL) +(.{17})", report, re.M)}


def trial(folder, **engine):
    job = load_job(write_job(folder, engine=engine))
    findings = try_engine(resolve(job).setup, Place(0, {"here": ()}))
    return {finding.subject: finding for finding in findings}


@pytest.mark.openmpi
def test_a_sharded_engine_is_tried_with_real_requests(standin, open_mpi, tiny_model, tmp_path):
    standin()
    engine = {"model": write_engine(tmp_path / "engine", tiny_model, tp=2), "tokenizer": tiny_model}
    report = tokenmill("doctor", write_job(tmp_path, engine=engine))
    assert {verdicts(report)[name] for name in (*TRIAL, "spawning", "TensorRT-LLM", "executorWorker")} == {"ok"}
    assert "orchestrator mode, 2 workers on 1 node" in report and "1.2.1" in report
    assert verdicts(report)["its sampler"] == "note"
    assert "255 prompt tokens ran, and 256 are an error row (prompt_too_long)" in report
    assert not (tmp_path / "out").exists()


@pytest.mark.slurm
def test_under_srun_an_engine_is_tried_across_nodes(standin, open_mpi, slurm, tiny_model, tmp_path):
    standin()
    engine = {"model": write_engine(tmp_path / "engine", tiny_model, tp=2, **MEDUSA), "medusa_choices": [[0]]}
    job = write_job(tmp_path, engine=engine | {"eos_ids": 2})
    srun = ("srun", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1", f"--mpi={find_mpi().srun_plugin}")
    report = tokenmill("doctor", job, launcher=slurm.command(*srun))
    assert report.count("leader mode, 2 workers on 2 nodes") == 1
    assert [verdicts(report)[name] for name in ("launcher", *TRIAL)] == ["ok", "ok", "ok", "note", "ok"]


@pytest.mark.slurm
def test_a_launcher_that_does_not_fit_is_a_failure(slurm):
    report = tokenmill("doctor", launcher=slurm.command("srun", "--ntasks=2", "--mpi=none"), status=1)
    assert verdicts(report) == {"launcher": "FAIL"}
    assert f"srun --mpi={find_mpi().srun_plugin}" in report


@pytest.mark.openmpi
def test_another_mpis_mpirun_on_the_path_is_a_failure(open_mpi, tmp_path, monkeypatch):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho HYDRA build details\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
    monkeypatch.setattr(machine, "find_mpi", lambda library=None: open_mpi)
    _, mpirun = machine.check_mpi()
    assert mpirun.verdict == "FAIL" and f"Put {open_mpi.launcher.parent} first on PATH" in mpirun.text


@pytest.mark.openmpi
def test_broken_spawning_says_how_to_do_without(open_mpi, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_coll", "no_such_component")
    finding = machine.check_spawning(is_needed=True)
    assert finding.verdict == "FAIL" and "engine.mode: leader" in finding.text


def test_a_job_that_cannot_run_is_a_failure_with_its_remedy(tmp_path):
    job = write_job(tmp_path, engine={"model": write_engine(tmp_path / "engine")})
    report = tokenmill("doctor", job, status=1)
    assert verdicts(report)["job"] == "FAIL" and "engine.tokenizer" in report and "Traceback" not in report


@pytest.mark.openmpi
def test_an_engine_that_cannot_load_leaves_its_log(standin, open_mpi, tmp_path):
    standin()
    finding = trial(tmp_path, model=write_engine(tmp_path / "engine"), eos_ids=2)["engine"]
    log = Path(re.search(r"printed is in (\S+)", finding.text)[1])
    assert finding.verdict == "FAIL" and "Traceback" in log.read_text()
    log.unlink()


@pytest.mark.openmpi
def test_a_cache_too_small_for_the_longest_row_is_found(standin, open_mpi, tiny_engine, tmp_path):
    standin()
    finding = trial(tmp_path, model=tiny_engine, eos_ids=2, kv_tokens=200)["long rows"]
    assert finding.verdict == "FAIL" and "engine.kv_tokens" in finding.text


@pytest.mark.openmpi
@pytest.mark.parametrize(
    ("sound", "broken", "failures"),
    [
        ("default_rng(self.request.sampling_config.seed or 0)", "default_rng(0)", {"sampling"}),
        ("self.end_id = -1 if", "self.end_id = -1 if True or", {"EOS"}),
        ("logits = self.engine.model.logits(hidden)", "logits = np.random.rand(384)", {"greedy"}),
    ],
)
def test_an_engine_that_decodes_wrongly_is_found(standin, open_mpi, tiny_engine, tmp_path, sound, broken, failures):
    source = standin(editable=True) / "tensorrt_llm/_simulation/sequences.py"
    source.write_text(source.read_text().replace(sound, broken))
    findings = trial(tmp_path, model=tiny_engine, eos_ids=2)
    assert failures <= {subject for subject, finding in findings.items() if finding.verdict == "FAIL"}


@pytest.mark.parametrize("command", re.search(r"```sh\n(.*?)```", DOCS.read_text(), re.S)[1].splitlines())
def test_the_commands_in_the_docs_pass(command, monkeypatch):
    monkeypatch.chdir(DOCS.parents[1])
    _, *arguments = command.split()
    shorter = ["--set=engine.max_sequence_tokens=96"] if arguments[1:] else []
    report = verdicts(tokenmill(*arguments, *shorter, timeout=300))
    assert report["MPI"] == "ok" and {"GPUs", "TensorRT-LLM", "spawning"} <= report.keys()
    if arguments[1:]:
        assert {report[name] for name in (*TRIAL, "EOS")} == {"ok"}
    else:
        assert report["engine"] == "note"
