# A TensorRT engine over two nodes of eight GPUs: each node is one pipeline stage, with its layers split eight ways.
engine:
  backend: tensorrt
  tensor_parallel: 8
  pipeline_parallel: 2
  mode: leader
  load_seconds: 3600   # most of a terabyte, from a shared file system
