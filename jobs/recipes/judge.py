import asyncio
from dataclasses import dataclass

import tokenmill

RUBRIC = "Task: {task}\n\nAnswer: {answer}\n\nIs the answer clear and correct? Reply Yes or No."


@dataclass
class Kept:
    explanation: str


async def is_good(task: str, answer: str, llm: tokenmill.Model) -> bool:
    chat = [{"role": "user", "content": RUBRIC.format(task=task, answer=answer)}]
    [verdict] = await llm.generate(chat, choices=["Yes", "No"])
    return verdict.output_text == "Yes"


async def explain(row: dict, llm: tokenmill.Model) -> list[Kept]:
    task = f"Explain {row['topic']} to {row['audience']} in two sentences."
    drafts = await llm.generate([{"role": "user", "content": task}], n=3, temperature=0.8)
    whole = [draft.output_text for draft in drafts if draft.finish_reason == "stop"]
    verdicts = await asyncio.gather(*(is_good(task, text, llm) for text in whole))
    return [Kept(text) for text, passed in zip(whole, verdicts, strict=True) if passed]
