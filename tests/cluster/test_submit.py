"""`tokenmill submit`: its checks, its script, and what Slurm makes of it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import hub  # noqa: F401
from support.jobs import TOKENMILL, assert_echoed, environment, read_rows, read_stats, tokenmill, write_job
from support.models import SMOLLM
from support.slurm import slurm, unavailable  # noqa: F401
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.launch.slurm.script import batch_script
from tokenmill.launch.slurm.submit import prepare_submission

ROOT = Path(__file__).parents[2]


def script_of(folder, *overrides, **sections):
    return batch_script(prepare_submission(load_job(write_job(folder, **sections), overrides), dry_run=True))


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}


def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path):
    job = write_job(tmp_path, engine={"tensor_parallel": 2})
    with job.open("a") as file:
        file.write(
            "slurm:\n  nodes: 3\n  gpus_per_node: 8\n  gpu_type: h100\n  time: 12:00:00\n  partition: batch\n"
            "  account: 007\n  qos: high\n  memory: 0\n  dependency: afterok:12\n  options: --exclusive\n"
            "  setup: [module load cuda]\n"
        )
    script = tokenmill("submit", job, "--dry-run")
    assert directives(script) >= {
        *("--nodes=3", "--gres=gpu:h100:8", "--ntasks-per-node=4", "--cpus-per-task=8", "--mem=0", "--time=12:00:00"),
        *("--partition=batch", "--account=007", "--qos=high", "--dependency=afterok:12", "--exclusive", "--requeue"),
    }
    assert "\nmodule load cuda\n" in script and "--mpi=pmi2" in script
    assert not (tmp_path / "out").exists()


def test_the_script_passes_shellcheck(tmp_path):
    if not shutil.which("shellcheck"):
        unavailable("needs shellcheck")
    script = script_of(tmp_path / "it's $here", slurm={"container": "pyxis", "image": "nvcr.io#a/b:1"})
    result = subprocess.run(["shellcheck", "--severity=warning", "-"], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"--gres=gpu:1", "--ntasks-per-node=1", "--signal=B:USR1@120"}),
        (["replicas=6", "slurm.nodes=2"], {"--gres=gpu:3", "--ntasks-per-node=3"}),
        (["engine.device=cpu", "replicas=4"], {"--ntasks-per-node=4"}),
        (["engine.tensor_parallel=16", "slurm.nodes=2", "slurm.gpus_per_node=8"], {"--ntasks-per-node=1"}),
        (["slurm.time=2", "slurm.requeue=false"], {"--time=2", "--signal=B:USR1@60", "--no-requeue"}),
    ],
)
def test_the_allocation_follows_the_engine(tmp_path, overrides, expected):
    asked = directives(script_of(tmp_path, *overrides))
    assert asked >= expected
    assert any("gres" in directive for directive in asked) != ("engine.device=cpu" in overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.time=4:00", "write 4:00:00 for hours"),
        ("slurm.time=4h", "no time limit"),
        ("slurm.options=--gpus-per-task=1", "slurm.gpus_per_node"),
        ("slurm.options=-C a100", "one long option"),
        ('slurm.partition="a\\nrm x"', "one line"),
        ("slurm.container=pyxis", "go together"),
        ("slurm.setup=export HF_TOKEN=hf_abc", "secret"),
        ("engine.tensor_parallel=4", "gpus_per_node: 2, the engine needs 4 GPUs"),
        ("input.column=text", "no column text"),
    ],
)
def test_a_mistake_is_found_before_the_queue(tmp_path, override, message):
    with pytest.raises(InvalidJob, match=message):
        script_of(tmp_path, "slurm.gpus_per_node=2", override)


def test_an_image_may_be_in_the_home_folder_and_is_looked_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = script_of(tmp_path, slurm={"container": "apptainer", "image": "~/a.sif", "mounts": "~/code:/code"})
    assert f",{tmp_path}/code:/code {tmp_path}/a.sif)" in script
    assert f"there is no {tmp_path}/a.sif here" in caplog.text


def test_an_input_may_be_missing_only_while_the_job_waits_for_another(tmp_path):
    missing = f"input.path={tmp_path}/later"
    assert "--dependency=afterok:1" in script_of(tmp_path, missing, "slurm.dependency=afterok:1")
    with pytest.raises(InvalidJob, match="later"):
        script_of(tmp_path, missing)


def test_a_hub_model_is_pinned_and_read_from_the_cache(tmp_path):
    submission = prepare_submission(load_job(write_job(tmp_path, engine={"model": SMOLLM})), dry_run=True)
    assert len(submission.job.engine.revision) == 40
    assert "export HF_HUB_OFFLINE=1" in batch_script(submission)


def test_a_dataset_on_the_hub_is_fetched_for_nodes_that_are_offline(hub, tmp_path):
    job = write_job(tmp_path, 7, input={"path": "hf://datasets/owner/set/data/train-*"})
    rows = (tmp_path / "prompts.parquet").read_bytes()
    hub.push("datasets/owner/set", {f"data/{name}.parquet": rows for name in ("train-0", "train-[1]", "test-0")})
    submission = prepare_submission(load_job(job), dry_run=False)
    hub.failing = "/"
    assert open_dataset(submission.job).num_rows == 14 and not list(tmp_path.rglob("test-0.parquet"))
    assert tmp_path / "hub" in submission.folders_read and submission.environment["HF_HUB_OFFLINE"] == "1"


@pytest.mark.parametrize("profile", sorted((ROOT / "configs/clusters").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_cluster_profile_gives_a_script(tmp_path, profile):
    assert "--time=" in script_of(tmp_path, extends=profile)


@pytest.mark.slurm
def test_the_job_runs_as_it_was_submitted_whatever_its_path(slurm, tmp_path):
    folder = tmp_path / 'it\'s a "100%j" $(job) #1 données'
    settings = {"nodes": 2, "gpus_per_node": 2, "time": "12:00:00", "options": ["--hold"], "setup": "echo set up"}
    job = write_job(folder, 200, slurm=settings, echo={"rows_per_step": 4, "step_seconds": 0.05})
    job_id = slurm.run(*TOKENMILL, "submit", job, "--parsable", env=environment()).stdout.strip()
    assert slurm.show(job_id, "TimeLimit") == "12:00:00"
    assert "PENDING" in slurm.run(*TOKENMILL, "status", folder / "out").stdout
    second = slurm.run(*TOKENMILL, "submit", job, env=environment(), check=False)
    assert second.returncode == 2 and f"job {job_id} is already queued" in second.stderr

    job.write_text("no longer a job")
    slurm.run("scontrol", "release", job_id)
    assert slurm.wait_for_end(job_id) == "COMPLETED"
    assert_echoed(folder / "out", 200)
    assert "set up" in (folder / f"out/logs/slurm-{job_id}.log").read_text()
    replicas = read_stats(folder / "out")["attempts"][0]["replicas"]
    assert [replica["node"] for replica in replicas] == ["n1", "n1", "n2", "n2"]
    assert "COMPLETED" in slurm.run(*TOKENMILL, "status", folder / "out").stdout


@pytest.mark.slurm
def test_a_rollout_runs_as_it_was_submitted(slurm, tmp_path):
    job = write_job(tmp_path, 3, rollout="f.py:run", slurm={"options": ["--hold"]})
    code = "from words import Line, WORD\nasync def run(row, llm) -> Line: return Line(WORD)"
    words = "import dataclasses\n@dataclasses.dataclass\nclass Line: word: str\nWORD = 'then'\nend_token = '</think>'\n"
    (tmp_path / "f.py").write_text(code)
    (tmp_path / "words.py").write_text(f"{words}API_KEY = 'sk-0123456789abcdefghij'")
    with pytest.raises(InvalidJob, match=r"words\.py:6: API_KEY seems to hold a secret"):
        prepare_submission(load_job(job), dry_run=True)
    (tmp_path / "words.py").write_text(words)
    job_id = slurm.run(*TOKENMILL, "submit", job, "--parsable", env=environment()).stdout.strip()

    (tmp_path / "f.py").unlink()
    (tmp_path / "words.py").write_text(words.replace("then", "now"))
    slurm.run("scontrol", "release", job_id)
    assert slurm.wait_for_end(job_id) == "COMPLETED"
    assert [line["word"] for line in read_rows(tmp_path / "out")] == ["then"] * 3


@pytest.mark.slurm
def test_the_shell_overrules_nothing_that_the_job_says(slurm, tmp_path):
    job = write_job(tmp_path, slurm={"partition": "main", "time": "1:00:00", "options": ["--hold"]})
    defaults = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "5", "SBATCH_NO_REQUEUE": "1", "SBATCH_ACCOUNT": "us"}
    stale = {"SLURM_JOB_ID": "99", "SLURM_NTASKS": "9", "SLURM_MEM_PER_CPU": "5", "CUDA_VISIBLE_DEVICES": "7"}
    shell = environment(SQUEUE_PARTITION="urgent", **defaults, **stale)
    job_id = slurm.run(*TOKENMILL, "submit", job, "--parsable", env=shell).stdout.strip()
    fields = [slurm.show(job_id, field) for field in ("Partition", "TimeLimit", "Requeue", "Account")]
    assert fields == ["main", "1:00:00", "1", "us"]
    assert "already queued" in slurm.run(*TOKENMILL, "submit", job, env=shell, check=False).stderr
    slurm.run("scontrol", "release", job_id)
    assert slurm.wait_for_end(job_id) == "COMPLETED"
    assert_echoed(tmp_path / "out", 50)


@pytest.mark.slurm
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 always imports from the working directory")
def test_the_working_directory_supplies_the_executor_but_not_pythons_own_modules(slurm, tmp_path):
    (tmp_path / "mine.py").write_text("from support.executors import Echo")
    (tmp_path / "tokenize.py").write_text("raise SystemExit('a script of the user')")
    job = write_job(tmp_path, engine={"backend": "mine:Echo"})
    script = Path(sys.executable).with_name("tokenmill")
    job_id = slurm.run(script, "submit", job, "--parsable", env=environment(), cwd=tmp_path).stdout.strip()
    assert slurm.wait_for_end(job_id) == "COMPLETED"


@pytest.mark.slurm
def test_slurms_refusal_is_passed_on(slurm, tmp_path):
    job = write_job(tmp_path, slurm={"partition": "nowhere"})
    result = slurm.run(*TOKENMILL, "submit", job, env=environment(), check=False)
    assert result.returncode == 2 and "invalid partition" in result.stderr
    assert not any((tmp_path / "out/slurm").iterdir())


@pytest.mark.slurm
def test_a_real_model_runs_on_the_fake_gpus(slurm, tmp_path, quick_model):
    job = write_job(tmp_path, 20, extends=ROOT / "configs/clusters/local.yaml", engine={"model": quick_model})
    job_id = slurm.run(*TOKENMILL, "submit", job, "--parsable").stdout.strip()
    assert slurm.wait_for_end(job_id, 240) == "COMPLETED"
    stats = read_stats(tmp_path / "out")
    assert (stats["backend"], stats["rows"], stats["error_rows"]) == ("builtin", 20, 0)
