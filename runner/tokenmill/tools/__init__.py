"""What the commands around `run` do: check, submit, bench, tune and doctor."""
