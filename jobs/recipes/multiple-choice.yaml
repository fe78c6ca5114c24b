# Multiple choice: the option that the model finds likeliest, from one prefill of the question.
rollout: multiple-choice.py:choose
input:
  path: ../inputs/quiz.jsonl
output:
  path: ../../out/multiple-choice
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
