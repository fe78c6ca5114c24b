import math
from typing import TypedDict

import tokenmill

FUNCTIONS = {"add": sum, "multiply": math.prod}
NUMBERS = {"type": "object", "properties": {"numbers": {"type": "array", "items": {"type": "number"}}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name.title()} numbers.", "parameters": NUMBERS}}
    for name in FUNCTIONS
]


class Episode(TypedDict):
    messages: list[dict]
    tools: list[dict]


async def calculate(row: dict, llm: tokenmill.Model) -> Episode | None:
    chat = [{"role": "user", "content": row["problem"]}]
    for _ in range(6):
        [reply] = await llm.generate(chat, tools=TOOLS, enable_thinking=False)
        chat, calls = reply.messages, reply.messages[-1].get("tool_calls")
        if not calls:
            return {"messages": chat, "tools": TOOLS} if reply.finish_reason == "stop" else None
        for call in calls:
            try:
                value = FUNCTIONS[call["function"]["name"]](call["function"]["arguments"]["numbers"])
            except (KeyError, TypeError) as error:
                value = f"Error: {error!r}"
            chat.append({"role": "tool", "content": str(value)})
    return None
