# Varied but coherent text: sample freely, and drop only the tokens far less likely than the best.
sampling:
  temperature: 0.9
  min_p: 0.1
