from typing import TypedDict

import tokenmill

TURNS = 3
ASK = "Write the one question that {audience} would ask next. Write nothing else."


class Conversation(TypedDict):
    messages: list[dict]


async def converse(row: dict, llm: tokenmill.Model) -> Conversation:
    chat, question = [], f"Tell me briefly about {row['topic']}."
    while True:
        [reply] = await llm.generate([*chat, {"role": "user", "content": question}])
        chat = reply.messages
        if len(chat) == 2 * TURNS:
            return {"messages": chat}
        # The request goes at the end of the chat, so all before it comes from the cache.
        [asked] = await llm.generate([*chat, {"role": "user", "content": ASK.format(**row)}], max_tokens=40)
        question = asked.messages[-1]["content"].strip()
