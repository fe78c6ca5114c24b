"""What runs in FP8: only what the job or the checkpoint asks for."""

from dataclasses import dataclass
from typing import Any, NoReturn

from tokenmill.checkpoint.files import read_json
from tokenmill.errors import InvalidJob
from tokenmill.executors.limits import checkpoint_dtype
from tokenmill.executors.protocol import Setup


@dataclass(frozen=True)
class Precision:
    quantizes: bool = False
    """The layers' weights are rounded to FP8 at load, and their products run in it."""
    fp8_checkpoint: bool = False
    """The products whose weights the checkpoint holds in FP8 run in FP8. Without it, such weights are widened."""
    fp8_kv: bool = False
    block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale, where the checkpoint has one for each block."""
    mxfp4_experts: bool = False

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
        fp8_kv=engine.kv_dtype == "fp8" or (engine.kv_dtype == "auto" and _has_fp8_kv(scheme)),
        block=_block(scheme),
        mxfp4_experts=scheme.get("quant_method") == "mxfp4",
    )


def dtype_name(setup: Setup) -> str:
    """FP8 products give results that float16 may not hold, until each token's scale is applied."""
    name = checkpoint_dtype(setup)
    return "bfloat16" if name == "float16" and setup.engine.dtype == "auto" and precision_of(setup).uses_fp8 else name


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
    if method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        _refuse(method or "a method that it does not name")
    return bool(method != "mxfp4")


def _block(scheme: dict[str, Any]) -> tuple[int, int] | None:
    roundings = [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
    stated = [scheme.get("weight_block_size"), *(rounding.get("block_structure") for rounding in roundings)]
    blocks = {(block[0], block[1]) for block in stated if block}
    if len(blocks) > 1 or any(inputs % 32 for _, inputs in blocks):
        _refuse(f"FP8 in blocks of {' and '.join(f'{outputs} x {inputs}' for outputs, inputs in sorted(blocks))}")
    return blocks.pop() if blocks else None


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
        if (strategy := (group.get("weights") or {}).get("strategy")) not in (None, "tensor", "channel", "block"):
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
        f"engine.model is quantised with {what}, and the builtin backend reads only FP8 and gpt-oss's MXFP4. "
        "Name the unquantised model and set engine.quantization: fp8"
    )
