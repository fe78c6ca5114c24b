# RL rollouts: a group of 8 for each problem, with log-probabilities. `answer` is carried over for the reward.
extends: ../configs/sampling/on-policy.yaml
input:
  path: inputs/problems.jsonl
  template:
    - role: user
      content: "{{ problem }} Reason step by step, and end with the number."
output:
  path: ../out/rl-rollouts
  include_prompt: true   # the first num_prompt_tokens of output_ids are the prompt
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  n: 8
  max_tokens: {column: budget}
