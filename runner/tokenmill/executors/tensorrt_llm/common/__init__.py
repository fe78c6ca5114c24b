"""What the two TensorRT-LLM backends share, beyond `executors.calls`."""
