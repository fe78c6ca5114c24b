"""The host's side of choosing tokens: what to ask of the device, and what its answers mean for each row."""
