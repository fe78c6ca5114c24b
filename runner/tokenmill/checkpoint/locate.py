"""Finds a job's model, fetching from the hub just the files that the job needs."""

from pathlib import Path

from tokenmill.checkpoint import adapter
from tokenmill.checkpoint.files import ModelFiles, read_json
from tokenmill.checkpoint.hub import fetch
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.job.engine import Engine

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "merges.txt", "tiktoken.model", "*.tiktoken")


def locate_model(engine: Engine, *, weights: bool = True) -> ModelFiles:
    """With `weights=False`, a hub model's weights are left where they are."""
    weights = weights and engine.weights != "random"
    folder, commit = _locate("engine.model", engine.model, engine.revision, weights, engine.trust_remote_code)
    if not (folder / "config.json").is_file():
        inside = next(folder.glob("*/config.json"), None) or next(folder.glob("snapshots/*/config.json"), None)
        hint = f". Did you mean {inside.parent}?" if inside else ""
        if (folder / adapter.CONFIG_FILE).is_file():
            hint = ". It is an adapter: name it as engine.adapter, and its base model as engine.model"
        raise InvalidJob(f"engine.model: {engine.model} has no config.json{hint}")

    tokenizer_folder = folder
    if engine.tokenizer is not None:
        tokenizer_folder, _ = _locate("engine.tokenizer", engine.tokenizer, None, False, engine.trust_remote_code)
    has_tokenizer = any(any(tokenizer_folder.glob(name)) for name in _TOKENIZER_FILES)
    if engine.tokenizer is not None and not has_tokenizer:
        raise InvalidJob(f"engine.tokenizer: {engine.tokenizer} has no tokenizer.json or other tokenizer file")

    heads = engine.medusa_heads if engine.speculation != "none" else None
    model = ModelFiles(
        folder=folder,
        hub_commit=commit,
        config=read_json(folder / "config.json"),
        tokenizer_folder=tokenizer_folder if has_tokenizer else None,
        eos_ids=engine.eos_ids or _stated_eos_ids(folder) or _stated_eos_ids(tokenizer_folder),
        trust_remote_code=engine.trust_remote_code,
        adapter_folder=_locate("engine.adapter", engine.adapter, None, True, False)[0] if engine.adapter else None,
        medusa_folder=_locate("engine.medusa_heads", heads, None, True, False)[0] if heads else None,
    )
    if weights and not model.is_tensorrt:
        _check_weights(folder, engine)
    if has_tokenizer and not engine.eos_ids:
        return model.model_copy(update={"eos_ids": tuple(dict.fromkeys([*model.eos_ids, *_tokenizers_eos_ids(model)]))})
    return model


def _locate(setting: str, name: str, revision: str | None, weights: bool, code: bool) -> tuple[Path, str | None]:
    path = Path(name)
    if path.is_absolute() or path.is_dir():
        if path.is_file():
            raise InvalidJob(f"{setting}: {name} is a file. Give the folder that holds it")
        if not path.is_dir():
            raise InvalidJob(f"{setting}: there is no folder {name}")
        return path.absolute(), None
    folder = fetch(setting, name, revision, weights=weights, code=code)
    return folder, folder.name


def _stated_eos_ids(folder: Path) -> tuple[int, ...]:
    config = read_json(folder / "config.json")
    for source in (read_json(folder / "generation_config.json"), config, config.get("text_config") or {}):
        stated = source.get("eos_token_id")
        ids = [eos for eos in (stated if isinstance(stated, list) else [stated]) if isinstance(eos, int) and eos >= 0]
        if ids:
            return tuple(dict.fromkeys(ids))
    return ()


def _tokenizers_eos_ids(model: ModelFiles) -> list[int]:
    """Many fine-tunes name their end of turn only in the tokenizer."""
    vocab_size = (model.config.get("text_config") or model.config).get("vocab_size")
    try:
        return [token for token in load_tokenizer(model).end_ids if not vocab_size or token < vocab_size]
    except InvalidJob:
        if model.eos_ids:  # a job of ids needs no tokenizer, and any other is refused later
            return []
        raise


def _check_weights(folder: Path, engine: Engine) -> None:
    """An executor of the user's own may keep its weights as it likes."""
    if ":" in engine.backend:
        return
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if missing := sorted(shard for shard in shards if not (folder / shard).is_file()):
        raise InvalidJob(f"engine.model: {engine.model} lacks {missing[0]}, which its index names")
    if not any(folder.glob("*.safetensors")):
        raise InvalidJob(
            f"engine.model: {engine.model} has no .safetensors weights. Pickled weights (.bin, .pt) can run code and "
            "are never loaded: convert them with transformers' save_pretrained. For timing, set engine.weights: random"
        )
