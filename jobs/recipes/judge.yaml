# Generate, judge and filter: three drafts for each topic, each judged by the model. The good ones are kept.
rollout: judge.py:explain
input:
  path: ../inputs/topics.csv
output:
  path: ../../out/judge
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_tokens: 160
