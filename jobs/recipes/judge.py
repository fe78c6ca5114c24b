import asyncio
from dataclasses import dataclass

import tokenmill

RUBRIC = "Task: {task}\n\nAnswer: {answer}\n\nHow clear and correct is the answer, from 1 to 5? Reply with the number."


@dataclass
class Kept:
    explanation: str
    grade: int


async def grade(task: str, answer: str, llm: tokenmill.Model) -> Kept:
    chat = [{"role": "user", "content": RUBRIC.format(task=task, answer=answer)}]
    [verdict] = await llm.generate(chat, choices=["1", "2", "3", "4", "5"])
    return Kept(answer, int(verdict.output_text))


async def explain(row: dict, llm: tokenmill.Model) -> list[Kept]:
    task = f"Explain {row['topic']} to {row['audience']} in two sentences."
    drafts = await llm.generate([{"role": "user", "content": task}], n=3, temperature=0.8)
    whole = [draft.output_text for draft in drafts if draft.finish_reason == "stop"]
    graded = await asyncio.gather(*(grade(task, text, llm) for text in whole))
    return [each for each in graded if each.grade >= 3]
