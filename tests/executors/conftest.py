import contextlib
import functools

import pytest

from support.tensorrt import RELEASE_1_2, copy_standin, use_standin, write_engine


@pytest.fixture(scope="session")
def standin_folder(tmp_path_factory):
    """One copy of each release serves all tests."""
    return functools.cache(lambda release: copy_standin(tmp_path_factory.mktemp("standin") / release, release))


@pytest.fixture
def standin(monkeypatch, standin_folder, tmp_path):
    """Call it to install the stand-in, as release 1.2 or as the one named. The test may change an `editable` one."""
    with contextlib.ExitStack() as stack:

        def install(release=RELEASE_1_2, *, editable=False):
            stack.close()
            folder = copy_standin(tmp_path / "site", release) if editable else standin_folder(release)
            return stack.enter_context(use_standin(monkeypatch, folder))

        yield install


@pytest.fixture(scope="session")
def tiny_engine(tiny_model, tmp_path_factory):
    return write_engine(tmp_path_factory.mktemp("engines") / "tiny", tiny_model)
