"""Turn a dataset of prompts into a dataset of completions, on as many GPUs as there are."""
