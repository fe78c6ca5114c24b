import json
import shutil

import pytest

from support.hub import hub  # noqa: F401
from support.models import SMOLLM
from tokenmill.checkpoint.locate import locate_model
from tokenmill.errors import InvalidJob, JobFailed
from tokenmill.job.engine import Engine


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def locate(model, **settings):
    return locate_model(Engine(model=str(model), **settings))


def test_eos_ids_are_the_first_that_the_model_states_and_the_tokenizers(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8, 9], "temperature": 0.6}')
    assert (locate(folder).eos_ids, locate(folder, eos_ids=5).eos_ids) == ((7, 8, 9, 2), (5,))
    (folder / "generation_config.json").write_text("{}")
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": 0}}')
    assert locate(folder).eos_ids == (0, 2)
    (folder / "config.json").write_text("{}")
    assert locate(folder).eos_ids == (2,)


def test_a_tensorrt_engine_takes_tokenizer_and_eos_ids_from_elsewhere(folder, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_config": {}, "build_config": {}}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert (locate(tmp_path).tokenizer_folder, locate(tmp_path).eos_ids) == (None, ())
    model = locate(tmp_path, tokenizer=str(folder))
    assert (model.is_tensorrt, model.tokenizer_folder, model.eos_ids) == (True, folder, (7, 8, 2))


def test_what_is_wrong_with_a_folder_is_named(folder):
    def refused(message, model=folder, **settings):
        with pytest.raises(InvalidJob, match=message):
            locate(model, **settings)

    refused("there is no folder", folder / "nothing")
    refused("is a file", folder / "config.json")
    refused(f"has no config.json. Did you mean {folder}", folder.parent)
    refused("engine.tokenizer: .* has no tokenizer.json", tokenizer=str(folder.parent))
    refused("neither a folder nor a hub id", "a/b/c")
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    refused("lacks model-00001")
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    refused("Pickled weights")
    assert locate(folder, weights="random").folder == folder
    (folder / "config.json").write_text("{")
    refused("config.json cannot be read as JSON")


def test_the_hub_is_asked_once_and_only_for_what_is_needed(empty_cache, monkeypatch):
    model = locate(SMOLLM, weights="random")
    assert len(model.hub_commit) == 40 and model.eos_ids == (2,)
    assert {file.suffix for file in model.folder.iterdir()} == {".json", ".txt"}

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidJob, match=r"HF_HUB_OFFLINE is set|no \.safetensors"):
        locate(SMOLLM)
    with pytest.raises(InvalidJob, match="HF_HUB_OFFLINE is set"):
        locate("owner/name")

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("the hub was asked again"))
    assert locate_model(Engine(model=SMOLLM, revision=model.hub_commit), weights=False) == model
    assert locate(SMOLLM, weights="random") == model


def test_a_download_that_an_outage_cut_short_is_never_taken_for_whole(hub, folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"additional_chat_templates/a.jinja": b"a"}
    hub.push("owner/model", files | {"onnx/config.json": b"{}"})
    hub.failing = "generation_config.json"
    with pytest.raises(JobFailed, match="owner/model"):
        locate("owner/model")
    hub.failing = "/"
    with pytest.raises(JobFailed, match="nor whole in the hub's cache, and the hub failed"):
        locate("owner/model")
    hub.failing = None
    model = locate("owner/model")
    assert {str(file.relative_to(model.folder)) for file in model.folder.rglob("*.*")} == files.keys()
    hub.failing = "/"
    assert locate("owner/model") == model
