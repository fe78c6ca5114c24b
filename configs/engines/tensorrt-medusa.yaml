# A Medusa engine with at least four heads. Jobs are greedy, and their answers are those of the base model.
engine:
  backend: tensorrt
  medusa_choices: [
    [0], [1], [2], [3],
    [0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [2, 0],
    [0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0],
    [0, 0, 0, 0],
  ]
