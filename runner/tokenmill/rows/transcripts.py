"""The columns of `output.messages`: a row's chat, ending with its answer, and what a trainer needs to render it."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.messages import standard_messages, with_parsed_arguments
from tokenmill.checkpoint.responses import with_reply
from tokenmill.checkpoint.tokenizer import Tokenizer, load_tokenizer
from tokenmill.inputs.columns import json_array
from tokenmill.rows.prompts import Chat

TRANSCRIPT_KEY = "tokenmill.transcript"


def has_transcripts(schema: pa.Schema) -> bool:
    """Whether the results' `messages` end with the answer, and are not a column of the input."""
    return TRANSCRIPT_KEY.encode() in (schema.metadata or {})


def pack_chats(chats: dict[int, Chat], num_rows: int, tokenizer: Tokenizer) -> pa.Array:
    """What is kept of each row's chat until it is answered, as JSON text."""
    packed: list[str | None] = [None] * num_rows
    for index, chat in chats.items():
        messages = list(map(with_parsed_arguments, standard_messages(chat.messages)))
        opening = tokenizer.responses.opening(messages, chat.text)
        packed[index] = json.dumps([messages, chat.options, opening], default=str)
    return pa.array(packed, pa.string())


def transcript_columns(packed: Sequence[str | None], answers: Sequence[str], model: ModelFiles) -> dict[str, pa.Array]:
    """A line with no chat has no messages."""
    tokenizer = load_tokenizer(model)
    endings = tokenizer.decode([[token] for token in model.eos_ids])
    columns: dict[str, list[Any]] = {"messages": [], "tools": [], "chat_template_kwargs": []}
    for chat, answer in zip(packed, answers, strict=True):
        messages, options, opening = json.loads(chat or '[null, {}, ""]')
        tools = options.pop("tools", None)
        answer = answer.removesuffix(next(filter(answer.endswith, endings), ""))  # which `keep_stop` keeps
        columns["messages"].append(
            messages and with_reply(messages, tokenizer.responses.parse(opening + answer, tools))
        )
        columns["tools"].append(tools)
        columns["chat_template_kwargs"].append(options)
    return {name: json_array(values) for name, values in columns.items()}
