# Token ids in, token ids and text out. `make demo` runs this file.
input:
  path: inputs/quickstart.parquet   # input_ids: questions in SmolLM2's chat format
output:
  path: ../out/quickstart
  text: true
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  max_tokens: 64
