"""The sampling settings that a model's generation_config.json asks for, and `sampling.from_model`."""

from typing import Any

from pydantic import ValidationError

from tokenmill.checkpoint.files import ModelFiles, read_json
from tokenmill.errors import InvalidJob
from tokenmill.job.diagnostics import reason
from tokenmill.job.sampling import Sampling

_OFF = {"temperature": (), "top_k": (0, -1), "top_p": (1,), "min_p": (0,)}
"""The values with which a file turns each option off."""


def model_sampling(model: ModelFiles) -> dict[str, Any]:
    """As a job's options. They have a temperature if the model is meant to be sampled from."""
    config = read_json(model.folder / "generation_config.json")
    if not config and model.tokenizer_folder:  # as for a TensorRT engine folder
        config = read_json(model.tokenizer_folder / "generation_config.json")
    stated = {name: config[name] for name, off in _OFF.items() if config.get(name) not in (None, *off)}
    options = {"temperature": 1.0, **stated} if config.get("do_sample", bool(stated)) else {}
    penalty = config.get("repetition_penalty")
    return options if penalty in (None, 1) else options | {"repetition_penalty": penalty}


def settle_sampling(sampling: Sampling, model: ModelFiles) -> Sampling:
    """With `from_model`, the model's value for each option that the job does not set."""
    if not sampling.from_model:
        return sampling
    own = {name: value for name, value in sampling if name in sampling.model_fields_set and value is not None}
    try:
        return Sampling.model_validate(model_sampling(model) | own | {"from_model": False})
    except ValidationError as error:
        mistake = error.errors()[0]
        cause = " ".join([*map(str, mistake["loc"]), reason(mistake)])
        raise InvalidJob(
            f"sampling.from_model: generation_config.json gives {model_sampling(model)}, but {cause}"
        ) from None
