# A thinking budget: the model reasons for at most the row's `budget` of tokens, and is then made to answer.
rollout: thinking-budget.py:answer
input:
  path: ../inputs/problems.jsonl
output:
  path: ../../out/thinking-budget
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct   # for real reasoning, name a model that writes <think>, such as Qwen3
