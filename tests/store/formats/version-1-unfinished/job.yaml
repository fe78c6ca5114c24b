input: {path: prompts, too_long: keep_start}
output: {path: out, commit_seconds: 0.1}
engine: {model: ./model, backend: "support.executors:Echo", options: {rows_per_step: 2, step_seconds: 0.05}}
sampling: {max_tokens: 8}
max_error_rate: 0.5
