"""What the two TensorRT-LLM backends share.

TensorRT-LLM schedules by itself. `executor` relays rows to it as `call`s, through a `runtime.Runtime` that each backend
writes for its own API, and makes up for what the library does differently or not at all.
"""
