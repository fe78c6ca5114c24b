# A tool-calling loop for any model: a JSON schema makes each step a valid call.
rollout: tool-loop.py:calculate
input:
  path: ../inputs/problems.jsonl
output:
  path: ../../out/tool-loop
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_tokens: 64
