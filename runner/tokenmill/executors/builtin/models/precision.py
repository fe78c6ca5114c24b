"""What runs in FP8: only what the job or the checkpoint asks for."""

from dataclasses import dataclass
from typing import Any, NoReturn

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup


@dataclass(frozen=True)
class Precision:
    quantizes: bool = False
    """The layers' weights are rounded to FP8 at load, and their products run in it."""
    fp8_checkpoint: bool = False
    """The products whose weights the checkpoint holds in FP8 run in FP8. Without it, such weights are widened."""
    fp8_kv: bool = False

    @property
    def uses_fp8(self) -> bool:
        return self.quantizes or self.fp8_checkpoint or self.fp8_kv


def precision_of(setup: Setup) -> Precision:
    """Raises `InvalidJob` for a checkpoint that is quantised in another way."""
    engine, scheme = setup.engine, quantization_scheme(setup)
    fp8_products = bool(scheme) and _has_fp8_products(scheme)
    return Precision(
        quantizes=engine.quantization == "fp8" or (fp8_products and engine.weights == "random"),
        fp8_checkpoint=fp8_products,
        fp8_kv=engine.kv_dtype == "fp8" or _has_fp8_kv(scheme),
    )


def quantization_scheme(setup: Setup) -> dict[str, Any]:
    """Empty for a plain checkpoint. ModelOpt writes a file of its own, and only lately a copy in config.json."""
    if modelopt := read_json(setup.model.folder / "hf_quant_config.json").get("quantization"):
        return {**modelopt, "quant_method": "modelopt"}
    return setup.model.config.get("quantization_config") or setup.model.config.get("compression_config") or {}


def _has_fp8_products(scheme: dict[str, Any]) -> bool:
    method = scheme.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors_has_fp8_products(scheme)
    if method == "modelopt":
        if scheme.get("quant_algo") not in (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            _refuse(f"ModelOpt's {scheme['quant_algo']}")
        return scheme.get("quant_algo") is not None
    if method not in ("fp8", "fbgemm_fp8"):
        _refuse(method or "a method that it does not name")
    if scheme.get("weight_block_size"):
        _refuse("FP8 that has a scale for each block of weights")
    return True


def _compressed_tensors_has_fp8_products(scheme: dict[str, Any]) -> bool:
    if scheme.get("transform_config"):
        _refuse("compressed-tensors and transforms of the activations")
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("compressed-tensors in a sparse format")
    groups = list((scheme.get("config_groups") or {}).values())
    for group in groups:
        for part in ("weights", "input_activations"):
            if (rounding := group.get(part)) and not _is_fp8(rounding):
                _refuse(f"compressed-tensors' {_type_name(rounding)} {part.replace('_', ' ')}")
        if (strategy := (group.get("weights") or {}).get("strategy")) not in (None, "tensor", "channel"):
            _refuse(f"FP8 that has a scale for each {strategy} of weights")
    return bool(groups) and all(group.get("input_activations") for group in groups)


def _has_fp8_kv(scheme: dict[str, Any]) -> bool:
    """A cache that is meant to be rounded in some other way loses nothing by staying in the model's type."""
    stated = scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo")
    return _is_fp8(stated) if isinstance(stated, dict) else stated == "FP8"


def _is_fp8(rounding: dict[str, Any]) -> bool:
    return _type_name(rounding) == "float8" and rounding.get("symmetric", True)


def _type_name(rounding: dict[str, Any]) -> str:
    return f"{rounding.get('type', 'int')}{rounding.get('num_bits', 8)}"


def _refuse(what: str) -> NoReturn:
    raise InvalidJob(
        f"engine.model is quantised with {what}, and the builtin backend reads only FP8 with a scale for each tensor "
        "or channel. Name the unquantised model and set engine.quantization: fp8, or set engine.backend: trtllm"
    )
