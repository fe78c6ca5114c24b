# Rejection sampling: draw four solutions at a time until one is right, and keep it as a chat to fine-tune on.
rollout: rejection-sampling.py:solve
input:
  path: ../inputs/sums.jsonl
output:
  path: ../../out/rejection-sampling
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_tokens: 96
