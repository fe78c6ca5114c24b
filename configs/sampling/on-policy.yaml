# Samples from the model's own distribution, with what a policy-gradient trainer needs of each token.
sampling:
  temperature: 1
  logprobs: true
  keep_stop: true   # the choice to stop is an action too
