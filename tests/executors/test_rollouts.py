"""A rollout gives the same records on every backend."""

import pytest

from support import vllm
from support.jobs import read_rows, tokenmill, write_job
from support.models import save_tiny_model

BACKENDS = [pytest.param("vllm", marks=vllm.MARKS)] if vllm.IS_INSTALLED else ["trtllm", "tensorrt"]


@pytest.mark.slow
@pytest.mark.skipif(vllm.ON_GPU, reason="compares tokens in float32, on the CPU")
@pytest.mark.parametrize("backend", BACKENDS)
def test_four_turns_are_those_of_builtin(request, tmp_path, backend):
    def run(**engine):
        folder = tmp_path / engine["backend"]
        tokenmill("run", write_job(folder, 6, rollout="support.rollouts:four_turns", engine=engine), timeout=900)
        return read_rows(folder / "out")

    if backend == "vllm":
        model = save_tiny_model(tmp_path / "model", head_dim=vllm.HEAD_DIM)
        engine = {"model": model, **vllm.SETTINGS}
    else:
        model = request.getfixturevalue("tiny_model")
        engine = {
            "model": request.getfixturevalue("tiny_engine") if backend == "tensorrt" else model,
            "tokenizer": model,
        }
        request.getfixturevalue("standin")()
    lines = run(backend=backend, **engine)
    assert {line["num_calls"] for line in lines} == {4}
    assert lines == run(backend="builtin", model=model, device="cpu")
