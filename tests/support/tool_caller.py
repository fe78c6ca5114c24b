"""An executor that calls a tool as Qwen does, and then gives its result."""

import re

from support.executors import Echo
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.batches import pack_completions


class ToolCaller(Echo):
    def _complete(self, requests):
        tokenizer, lines = load_tokenizer(self._setup.model), []
        prompts = tokenizer.decode(requests["input_ids"].to_pylist())
        for row, prompt in zip(requests["row"].to_pylist(), prompts, strict=True):
            assert "Multiply numbers." in prompt and prompt.endswith("<think></think>")
            value = re.search(r"tool\n(\d+)", prompt)
            call = '<tool_call>\n{"name": "multiply", "arguments": {"numbers": [6, 4]}}\n</tool_call>'
            [ids] = tokenizer.encode([f"It is {value[1]}." if value else call], is_chat=True)
            lines.append({"row": row, "sample": 0, "output_ids": ids, "finish_reason": "stop"})
        return pack_completions(lines, self._schema)
