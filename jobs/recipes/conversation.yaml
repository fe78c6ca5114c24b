# A conversation of three turns, in which the model also writes the user's questions.
rollout: conversation.py:converse
input:
  path: ../inputs/topics.csv
output:
  path: ../../out/conversation
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  temperature: 0.7
  max_tokens: 160
