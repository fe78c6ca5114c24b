from typing import TypedDict

import tokenmill


class Choice(TypedDict):
    chosen: str
    option_logprobs: list[float]
    is_right: bool


async def choose(row: dict, llm: tokenmill.Model) -> Choice:
    results = await llm.score(f"Question: {row['question']}\nAnswer:", [f" {option}" for option in row["options"]])
    logprobs = [result.cumulative_logprob for result in results]
    chosen = row["options"][logprobs.index(max(logprobs))]
    return {"chosen": chosen, "option_logprobs": logprobs, "is_right": chosen == row["answer"]}
