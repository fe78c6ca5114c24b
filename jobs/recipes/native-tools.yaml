# A tool-calling loop in the model's own format, for models that were trained to call tools.
rollout: native-tools.py:calculate
input:
  path: ../inputs/problems.jsonl
output:
  path: ../../out/native-tools
engine:
  model: Qwen/Qwen3-0.6B
sampling:
  max_tokens: 256
