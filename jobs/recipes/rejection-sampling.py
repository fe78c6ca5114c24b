import re
from typing import TypedDict

import tokenmill


class Example(TypedDict):
    messages: list[dict]
    rounds: int


def final_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


async def solve(row: dict, llm: tokenmill.Model) -> Example | None:
    chat = [{"role": "user", "content": f"{row['problem']} Be brief, and end with the number."}]
    for rounds in range(1, 5):
        for result in await llm.generate(chat, n=4, temperature=0.8):
            if result.finish_reason == "stop" and final_number(result.output_text) == row["answer"]:
                return {"messages": result.messages, "rounds": rounds}
    return None
