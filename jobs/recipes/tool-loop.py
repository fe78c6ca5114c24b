import json
import operator
from typing import TypedDict

import tokenmill

TOOLS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 9999}
STEP = {"tool": {"enum": [*TOOLS, "finish"]}, "a": NUMBER, "b": NUMBER}
SCHEMA = {"type": "object", "properties": STEP, "required": list(STEP), "additionalProperties": False}
RULES = (
    'Call one tool at a time, as in {"tool": "add", "a": 2, "b": 3}. Call finish once the last result is the answer.'
)


class Episode(TypedDict):
    messages: list[dict]
    is_right: bool


async def calculate(row: dict, llm: tokenmill.Model) -> Episode | None:
    chat, value = [{"role": "system", "content": RULES}, {"role": "user", "content": row["problem"]}], None
    for _ in range(4):
        [reply] = await llm.generate(chat, json_schema=SCHEMA)
        if reply.finish_reason == "length":
            return None
        chat, step = reply.messages, json.loads(reply.output_text)
        if step["tool"] == "finish":
            break
        value = TOOLS[step["tool"]](step["a"], step["b"])
        chat.append({"role": "user", "content": f"Result: {value}"})
    return {"messages": chat, "is_right": value == row["answer"]}
