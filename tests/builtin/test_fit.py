"""What `check` says of a GPU's memory."""

import re
from pathlib import Path

import pytest

from support.builtin import make_setup
from support.families import save_model
from support.jobs import write_job
from tokenmill.executors.builtin.fit import estimate_fit
from tokenmill.job.load import load_job
from tokenmill.tools.check.findings import check_job
from tokenmill.tools.check.text import describe

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss"])
def test_the_weights_are_about_those_of_the_checkpoint(model_type, tmp_path):
    model = save_model(tmp_path, model_type)
    stored = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    assert estimate_fit(make_setup(model, dtype="float32"), 2**32, 100)["weight_bytes"] == pytest.approx(
        stored, rel=0.05
    )


@pytest.mark.parametrize(
    ("model", "gpu_gb", "said"),
    [
        ("qwen3-30b-a3b", 80, r"take 56.9 GiB .* holds about 2\d\d sequences of 1,008 tokens.*\n.* is 1\."),
        ("qwen3-30b-a3b", 24, r"no room for a sequence.*\n.* is 4\."),
        ("gemma-4-31b", 4, "No engine.tensor_parallel holds"),
    ],
)
def test_check_names_the_least_sharding(model, gpu_gb, said, tmp_path):
    engine = {"model": str(MODELS / model), "backend": "builtin", "weights": "random"}
    job = load_job(write_job(tmp_path, [[5] * 1000], engine=engine))
    assert re.search(said, describe(check_job(job, gpu_gb=gpu_gb)))
