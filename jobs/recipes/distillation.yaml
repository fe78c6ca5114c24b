# Distillation on given answers: the teacher's 8 likeliest tokens at each position of the answer, and of it alone.
input:
  path: ../inputs/answers.jsonl
  template:
    - role: user
      content: "{{ question }}"
  answer: response
output:
  path: ../../out/distillation
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  top_logprobs: 8
