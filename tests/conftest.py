import gc
import os
import shutil

import pytest

from support.gate import FOLDER_VARIABLE, Gate
from support.models import save_tiny_model, with_config

HAS_GPU = shutil.which("nvidia-smi") is not None

# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Tests start thousands of processes, each of which would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(10_000)  # as in an engine, which imports the same libraries
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def gate(tmp_path_factory, monkeypatch):
    """A job whose backend is `gate.before(BACKEND)` cannot finish until `gate.open()`."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder := tmp_path_factory.mktemp("gate")))
    return Gate(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer random Llama with a tokenizer and a chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def quick_model(tiny_model, tmp_path_factory):
    """The same network as a Mistral, whose engine starts a quarter sooner: transformers imports more for a Llama."""
    changes = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    return with_config(tiny_model, tmp_path_factory.mktemp("quick"), **changes)
