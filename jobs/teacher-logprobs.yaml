# Distillation targets: the teacher's 8 likeliest tokens at each position of finished conversations.
input:
  path: inputs/conversations.jsonl
output:
  path: ../out/teacher-logprobs
  include_prompt: true   # output_ids holds the tokens that the prompt_* columns line up with
  columns: [id]
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_tokens: 0          # score, and generate nothing
  prompt_logprobs: true
  top_logprobs: 8
