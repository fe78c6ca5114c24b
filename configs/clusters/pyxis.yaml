# Whole nodes, in an image that has TensorRT-LLM and tokenmill. docs/slurm-and-mpi.md shows how to make it.
extends: eight-gpu-nodes.yaml
slurm:
  container: pyxis
  image: /path/to/tokenmill.sqsh
