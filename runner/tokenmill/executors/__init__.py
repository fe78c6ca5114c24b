"""Executors turn requests into completions. `protocol` is the contract; each backend is a subpackage."""
