"""The two backends on TensorRT-LLM: `tensorrt` is `engine_api`, and `trtllm` is `llm_api`."""
