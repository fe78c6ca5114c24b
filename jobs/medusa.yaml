# Medusa on the builtin backend, from .npy to .npy and CSV. Train heads first, on a thousand questions or so:
#   python benchmarks/train_medusa_heads.py questions.jsonl out/medusa-heads --field question
#   tokenmill run jobs/medusa.yaml
#   tokenmill export out/medusa out/answers.npy
#   tokenmill export out/medusa out/answers.csv
input:
  path: inputs/quickstart.npy   # int32 [rows, length]: questions in SmolLM2's chat format
  pad_id: -1
output:
  path: ../out/medusa
  text: true
engine:
  backend: builtin
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  speculation: medusa           # with auto, the heads draft only while that pays
  medusa_heads: ../out/medusa-heads
  medusa_choices: [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]
sampling:
  max_tokens: 64
