# Llama 3.1 405B, one replica over two nodes. Build the engine first, as docs/backends.md shows.
extends: [../../configs/engines/tensorrt-two-nodes.yaml, ../../configs/clusters/eight-gpu-nodes.yaml]
input:
  path: ../inputs/problems.jsonl
  template: [{role: user, content: "{{ problem }}"}]
output:
  path: ../../out/tensorrt-two-nodes
engine:
  model: ../../engines/llama-405b-tp8-pp2
  tokenizer: meta-llama/Llama-3.1-405B-Instruct
slurm:
  nodes: 2   # four would run two replicas
