import pytest

from support.tensorrt import RELEASE_1_2, forget_standin, install_standin, write_engine


@pytest.fixture
def standin(monkeypatch, tmp_path):
    """Call it to install the stand-in, as release 1.2 or as the one named."""
    yield lambda release=RELEASE_1_2: install_standin(monkeypatch, tmp_path / "site", release)
    if (tmp_path / "site").exists():  # the real library must never be imported twice
        forget_standin()


@pytest.fixture(scope="session")
def tiny_engine(tiny_model, tmp_path_factory):
    return write_engine(tmp_path_factory.mktemp("engines") / "tiny", tiny_model)
