# Labels: every answer is one of the choices, and cumulative_logprob says how likely the model found it.
input:
  path: inputs/reviews.csv
  template: |-
    Review: The kettle leaked on the first day and nobody answered my emails.
    Sentiment: negative

    Review: A lovely lamp, and it arrived a day early.
    Sentiment: positive

    Review: {{ review }}
    Sentiment:
output:
  path: ../out/labels
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  choices: [" positive", " negative"]
  max_tokens: 8
  logprobs: true
