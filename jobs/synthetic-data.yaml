# Synthetic data: two explanations of each topic in a spreadsheet.
extends: ../configs/sampling/diverse.yaml
input:
  path: inputs/topics.csv
  template:
    - role: system
      content: You write short, accurate explanations.
    - role: user
      content: Explain {{ topic }} to {{ audience }} in one paragraph.
output:
  path: ../out/synthetic-data
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  n: 2
  max_tokens: 200
