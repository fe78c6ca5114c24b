import pytest

from support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer random Llama with a tokenizer and a chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))
