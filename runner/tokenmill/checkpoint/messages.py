"""The shapes in which people write a chat's messages, and the ones that chat templates read."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_MEDIA = re.compile("image|audio|video|file")


class BadChat(ValueError):
    """The model would not see the chat as it was written."""


def standard_messages(chat: list[Any]) -> list[Message]:
    """With `role` and `content`, and without null keys, as transformers gives them to a template."""
    messages = []
    for number, written in enumerate(chat):
        message = {k: v for k, v in written.items() if v is not None} if isinstance(written, dict) else {}
        if "role" not in message and isinstance(message.get("from"), str):
            message = _from_sharegpt(message)
        if not isinstance(message.get("role"), str):
            raise BadChat(f"message {number} has no role")
        if "content" not in message and not any(map(message.get, ("tool_calls", "tool_responses", *REASONING_FIELDS))):
            raise BadChat(f"message {number} has no content")
        for part in parts_of(message):
            if _MEDIA.search(str(part.get("type"))):
                raise BadChat(f"message {number} holds a part that is not text, but {part['type']}")
        messages.append(message)
    return messages


def _from_sharegpt(turn: Message) -> Message:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    if speaker == "function_call" and isinstance(calls := _parsed(value), dict | list):  # LLaMA-Factory's
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls, **turn}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), **({} if value is None else {"content": value}), **turn}


def with_reasoning_aliases(message: Message) -> Message:
    """Each template reads the reasoning under one of its names."""
    field = next(filter(message.__contains__, REASONING_FIELDS), None)
    return message if field is None else {"thinking": message[field], **message, "reasoning_content": message[field]}


def parts_of(message: Message) -> list[dict[str, Any]]:
    """OpenAI's typed parts, if the content is a list of them. A tool's result may be any other list."""
    content = message.get("content")
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return []
    return content if message["role"] != "tool" or all("type" in part and "text" in part for part in content) else []


def with_joined_parts(message: Message) -> Message:
    parts = parts_of(message)
    if not parts and (message.get("content") != [] or message["role"] == "tool"):
        return message
    if odd := next((part for part in parts if not isinstance(part.get("text"), str)), None):
        raise BadChat(f"a message holds a part of type {odd.get('type')}, which the chat template does not read")
    return message | {"content": "".join(part["text"] for part in parts)}


def string_arguments(message: Message) -> bool:
    """Whether a tool call's arguments are JSON text, as OpenAI writes them."""
    return "tool_calls" in message and with_arguments(message, lambda text: None) != message


def with_arguments(message: Message, change: Callable[[str], Any]) -> Message:
    """With each of those texts changed."""

    def changed(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": changed(call["function"])}
        is_text = isinstance(call, dict) and isinstance(call.get("arguments"), str)
        return call | {"arguments": change(call["arguments"])} if is_text else call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(changed, calls))} if isinstance(calls, list) else message


def with_parsed_arguments(message: Message) -> Message:
    return with_arguments(message, lambda text: _parsed(text.strip() or "{}"))


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return text
