import json

import pynvml
import pytest

from support.jobs import write_job
from support.tensorrt import write_engine
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.launch.slurm.submit import prepare_submission
from tokenmill.runtime.resolve import resolve
from tokenmill.tools.check.findings import check_job


@pytest.fixture
def two_gpus(monkeypatch):
    """NVML is a stand-in, with an H100 and a T4."""
    cards = {"GPU-new": (9, 0), "GPU-old": (7, 5)}
    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": list(cards).__getitem__,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetCudaComputeCapability": cards.__getitem__,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)


@pytest.mark.parametrize(
    ("visible", "stated", "settings", "dtype"),
    [
        ("", "bfloat16", [], "float32"),
        ("0", "bfloat16", ["engine.device=cpu"], "float32"),
        ("0", "float32", [], "bfloat16"),
        ("0", "float16", [], "float16"),
        ("0,1", "bfloat16", [], "float16"),
        ("0,1", "bfloat16", ["engine.dtype=float32"], "float32"),
    ],
)
def test_the_dtype_is_one_that_every_gpu_can_run(two_gpus, monkeypatch, tmp_path, visible, stated, settings, dtype):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    job_file, config = write_job(tmp_path), tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": stated}))
    assert resolve(load_job(job_file, ["engine.device=auto", *settings])).dtype == dtype


@pytest.mark.parametrize("command", [check_job, lambda job: prepare_submission(job, dry_run=True)])
def test_an_orchestrator_across_nodes_is_refused_before_a_run_would(tmp_path, command):
    engine = {"model": write_engine(tmp_path / "engine", tp=2), "eos_ids": 2, "mode": "orchestrator"}
    job_file = write_job(tmp_path, engine=engine, slurm={"nodes": 2, "gpus_per_node": 1})
    with pytest.raises(InvalidJob, match="the engine spans 2 nodes"):
        command(load_job(job_file, ["engine.backend=auto", "engine.device=auto"]))
