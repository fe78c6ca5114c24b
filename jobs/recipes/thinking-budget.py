from typing import TypedDict

import tokenmill


class Answer(TypedDict):
    reasoning: str
    response: str
    was_cut_off: bool


async def answer(row: dict, llm: tokenmill.Model) -> Answer:
    chat = [{"role": "user", "content": row["problem"]}]
    [thought] = await llm.generate(chat, max_tokens=row["budget"], stop="</think>")
    reasoning = thought.output_text.strip().removeprefix("<think>").strip()
    # The model continues a last message that is the assistant's.
    begun = {"role": "assistant", "content": f"<think>\n{reasoning}\n</think>\n\nThe answer is"}
    [reply] = await llm.generate([*chat, begun], max_tokens=32)
    response = f"The answer is{reply.output_text}"
    return {"reasoning": reasoning, "response": response, "was_cut_off": thought.finish_reason == "length"}
