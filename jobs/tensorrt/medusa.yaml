# Vicuna 7B with Medusa heads, a replica on each GPU. Build the engine first, as docs/backends.md shows.
extends: ../../configs/engines/tensorrt-medusa.yaml
input:
  path: ../inputs/problems.jsonl
  template: "USER: {{ problem }} ASSISTANT:"
output:
  path: ../../out/tensorrt-medusa
engine:
  model: ../../engines/vicuna-7b-medusa
  tokenizer: lmsys/vicuna-7b-v1.3
