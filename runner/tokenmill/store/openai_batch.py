"""Results as the lines of an OpenAI batch's output file: one for each row, with its samples as the choices."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tokenmill.checkpoint.tokenizer import Tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.store.folder import OutputFolder
from tokenmill.store.manifest import Manifest, read_manifest
from tokenmill.store.results import Result, Results, record_columns

_LEAST_LOGPROB = -9999.0  # as OpenAI writes it, since JSON has no infinity


def batch_lines(results: Results) -> Iterator[dict[str, Any]]:
    """A row is known by its `custom_id`, or by its number where the input had none."""
    if record_columns(results.schema):
        raise InvalidJob("a batch's output file holds answers, and these are a rollout's records. Export without --as")
    if "output_text" not in results.schema.names:
        raise InvalidJob("a batch's output file holds text, and these results have no output_text; see output.text")
    manifest, tokenizer = read_manifest(OutputFolder(results.path)), None
    if "logprobs" in results.schema.names:
        if manifest.tokenizer_folder is None:
            raise InvalidJob("a batch's output file spells out the token of each log-probability: it needs a tokenizer")
        tokenizer = Tokenizer(manifest.tokenizer_folder)
    for row, group in groupby(results, key=lambda result: result.row):
        samples = list(group)
        first, name = samples[0], f"{int(manifest.began_at.timestamp()):x}{row:08x}"
        custom_id = first.source.get("custom_id")
        line: dict[str, Any] = {"id": f"batch_req_{name}", "custom_id": str(row if custom_id is None else custom_id)}
        if first.finish_reason == "error":
            yield line | {"response": None, "error": {"code": first.error_code, "message": first.error}}
        else:
            body = _body(samples, name, manifest, tokenizer)
            yield line | {"response": {"status_code": 200, "request_id": f"req_{name}", "body": body}, "error": None}


def _body(samples: list[Result], name: str, manifest: Manifest, tokenizer: Tokenizer | None) -> dict[str, Any]:
    is_chat = samples[0].messages is not None
    prompt_tokens = samples[0].num_prompt_tokens or 0
    output_tokens = sum(sample.num_output_tokens or 0 for sample in samples)
    return {
        "id": f"chatcmpl-{name}" if is_chat else f"cmpl-{name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(manifest.began_at.timestamp()),
        "model": manifest.public_name(),
        "choices": [(_chat_choice if is_chat else _text_choice)(sample, tokenizer) for sample in samples],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
        },
    }


def _chat_choice(sample: Result, tokenizer: Tokenizer | None) -> dict[str, Any]:
    assert sample.messages
    reply = sample.messages[-1]
    message = {"role": "assistant", "content": reply["content"], "refusal": None}
    if reasoning := reply.get("reasoning_content") or reply.get("thinking"):
        message["reasoning_content"] = reasoning
    if calls := reply.get("tool_calls"):
        message["content"] = reply["content"] or None
        message["tool_calls"] = [_call(sample, index, call["function"]) for index, call in enumerate(calls)]
    logprobs = None
    if tokenizer and (request := _request(sample)).get("logprobs"):
        logprobs = {"content": _scores(sample, request.get("top_logprobs") or 0, tokenizer), "refusal": None}
    reason = "tool_calls" if calls and sample.finish_reason == "stop" else sample.finish_reason
    return {"index": sample.sample, "message": message, "logprobs": logprobs, "finish_reason": reason}


def _text_choice(sample: Result, tokenizer: Tokenizer | None) -> dict[str, Any]:
    logprobs = None
    if tokenizer and (num_top := _request(sample, is_chat=False).get("logprobs")) is not None:
        scores, offsets = _scores(sample, num_top, tokenizer), [0]
        for score in scores:
            offsets.append(offsets[-1] + len(score["token"]))
        logprobs = {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [{top["token"]: top["logprob"] for top in score["top_logprobs"]} for score in scores],
            "text_offset": offsets[:-1],
        }
    text = sample.output_text
    return {"index": sample.sample, "text": text, "logprobs": logprobs, "finish_reason": sample.finish_reason}


def _request(sample: Result, is_chat: bool = True) -> dict[str, Any]:
    """The row's body. A row that has none gets all the log-probabilities that there are."""
    body, num_top = sample.source.get("body"), len(sample.top_ids[0]) if sample.top_ids else 0
    return body if isinstance(body, dict) else {"logprobs": is_chat or num_top, "top_logprobs": num_top}


def _call(sample: Result, index: int, function: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {
        "id": f"call_{sample.row}_{sample.sample}_{index}",
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _scores(sample: Result, num_top: int, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.token_bytes(token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(spelling),
        }

    logprobs, ids = sample.logprobs or [], sample.output_ids or []
    scores = list(map(entry, ids[len(ids) - len(logprobs) :], logprobs))  # the ids may start with the prompt
    for place, score in enumerate(scores):
        top = (
            (sample.top_ids[place], sample.top_logprobs[place]) if sample.top_ids and sample.top_logprobs else ([], [])
        )
        score["top_logprobs"] = list(map(entry, top[0][:num_top], top[1]))
    return scores
