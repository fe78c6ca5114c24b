"""Rollouts for tests and benchmarks. Most take token ids, so that the model needs no tokenizer."""

import asyncio
import ctypes
import random
import re
import sys
import time
from typing import TypedDict

import tokenmill


class Turn(TypedDict):
    ids: list[int]


async def once(row, llm) -> Turn:
    [result] = await llm.generate(row["input_ids"])
    return {"ids": result.output_ids}


class Lookalike(TypedDict):
    output_ids: list
    output_text: str


async def like_a_plain_job(row, llm) -> Lookalike:
    [first] = await llm.generate(row["input_ids"][:3])
    [second] = await llm.generate(row["input_ids"])
    return {"output_ids": [first.output_ids, second.output_ids], "output_text": "some"}


async def four_turns(row, llm) -> Turn:
    """Each turn is the last one's prompt and answer, and as many new ids as the first had."""
    chat = []
    for turn in range(4):
        chat += row["input_ids"][turn:] + row["input_ids"][:turn]
        [result] = await llm.generate(chat)
        chat += result.output_ids
    return {"ids": chat}


async def branches(row, llm) -> list[Turn]:
    """Two branches of two calls, in an order that differs from run to run. A fifth of the rows give nothing."""

    async def branch():
        await asyncio.sleep(random.random() / 100)
        [first] = await llm.generate(row["input_ids"], max_tokens=3)
        return [result.output_ids for result in await llm.generate(first.output_ids, n=2, temperature=1)]

    left, right = await asyncio.gather(branch(), branch())
    return [{"ids": ids} for ids in left + right] if left[0][0] % 5 else []


SANDBOX = asyncio.Semaphore(1)


async def misbehave(row, llm) -> Turn | None:
    [first] = await llm.generate(row["input_ids"])
    match row["act"]:
        case "raise":
            raise ValueError("api_key=hunter2 is wrong")
        case "exit":
            await asyncio.gather(_exit())
        case "wrong type":
            return {"ids": "7"}
        case "bad call":
            await llm.generate([10**6])
        case "caught call":
            try:
                await llm.generate([])
            except tokenmill.CallFailed as error:
                return {"ids": [len(error.code)]}
        case "call for ever":
            while True:
                await llm.generate([5])
        case "wait":
            await asyncio.Event().wait()
        case "loop":
            re.match("(a+)+b", "a" * 100)
        case "queue":
            async with SANDBOX:
                await asyncio.sleep(0.1)
        case "leave a call":
            asyncio.ensure_future(llm.generate([5]))  # noqa: RUF006
            await asyncio.sleep(0)
            return None
        case "loop and catch":
            while True:
                try:  # noqa: SIM105
                    time.sleep(100)
                except BaseException:
                    pass
        case "thread":
            await asyncio.to_thread(time.sleep, 10_000)
        case "crash":
            ctypes.string_at(0)
        case "native loop":
            sum(range(10**15))
    [second] = await llm.generate(first.output_ids)
    return {"ids": second.output_ids}


async def _exit():
    sys.exit(3)


class Chat(TypedDict):
    messages: list[dict]


async def chat(row, llm) -> Chat:
    [result] = await llm.generate([{"role": "user", "content": row["question"]}])
    return {"messages": result.messages}


class Scores(TypedDict):
    generated: list[float]
    scored: list[float]
    other: float
    messages: list[dict]


async def score_own_answer(row, llm) -> Scores:
    [made] = await llm.generate(row["input_ids"], temperature=1)
    own, other = await llm.score(row["input_ids"], [made.output_ids, [5, 6]])
    [reply] = await llm.generate([{"role": "user", "content": "bada"}], regex="(ki|lo){3}")
    return Scores(generated=made.logprobs, scored=own.logprobs, other=other.cumulative_logprob, messages=reply.messages)
