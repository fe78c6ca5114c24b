"""What the backends on other people's engines share: those for TensorRT-LLM and for vLLM.

Such an engine schedules by itself. `executor` gives it rows as `call`s, through a `runtime.Runtime` that each
backend writes for its own API, and makes up for what the engines do differently or not at all.
"""
