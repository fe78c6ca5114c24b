# FP8 weights, activations and KV cache, for an H100 or newer. `builtin` quantises any checkpoint as it loads;
# `trtllm` and `tensorrt` need a checkpoint or an engine that is FP8 already, so for others `auto` picks `builtin`.
engine:
  quantization: fp8
  kv_dtype: fp8
