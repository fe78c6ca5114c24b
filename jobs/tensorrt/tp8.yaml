# Llama 3.3 70B, a replica on each of two nodes. Build the engine first, as docs/backends.md shows.
extends: [../../configs/engines/tensorrt-tp8.yaml, ../../configs/clusters/eight-gpu-nodes.yaml]
input:
  path: ../inputs/problems.jsonl
  template: [{role: user, content: "{{ problem }}"}]
output:
  path: ../../out/tensorrt-tp8
engine:
  model: ../../engines/llama-70b-tp8
  tokenizer: meta-llama/Llama-3.3-70B-Instruct   # an engine folder has neither a tokenizer nor EOS ids
sampling:
  temperature: 0.6
  top_p: 0.9
slurm:
  nodes: 2
