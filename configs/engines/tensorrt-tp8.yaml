# A TensorRT engine over the eight GPUs of one node: an orchestrator, and an executorWorker on each GPU.
engine:
  backend: tensorrt
  tensor_parallel: 8   # held against the engine, which states its own
  kv_fraction: 0.9
