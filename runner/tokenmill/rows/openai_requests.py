"""Reads a line of an OpenAI batch file as a prompt, sampling options and variables for the chat template.

Each key of a body is honoured, or has no bearing on the answer, or makes the line a `BadRequest`.
"""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import ErrorCode
from tokenmill.inputs.columns import json_array
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import RowSettings
from tokenmill.rows.cells import cell_values
from tokenmill.rows.prompts import Problems

Json = dict[str, Any]

_AS_THEY_ARE = {"max_tokens", "n", "temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty"}
# vLLM's additions, which files written for its `run-batch` have.
_AS_THEY_ARE |= {"top_k", "min_p", "min_tokens", "repetition_penalty", "ignore_eos"}
_RENAMED = {"max_completion_tokens": "max_tokens", "stop_token_ids": "stop_ids"}
_CHAT_VARIABLES = {"tools", "reasoning_effort"}
# The job says which model runs, and the rest is for OpenAI's accounts and caches.
_NO_BEARING = {"model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_NO_BEARING |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_DEFAULTS = {
    "stream": False,
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "logit_bias": {},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "top_k": -1,
    "tools": [],
}
"""The values at which these keys ask for nothing."""


class BadRequest(ValueError):
    """The message says what cannot be honoured."""


@dataclass(frozen=True)
class BatchRequest:
    prompt: Any
    """Chat messages, text or ids, not yet checked."""
    options: Json
    """By their names in `Sampling`, not yet checked."""
    chat_variables: Json
    top_logprobs: int | None
    """None unless log-probabilities are wanted."""


class BatchReader:
    """Gives a chunk of a batch file the columns of a plain input. `job` is the one that `fit_to_batch` made."""

    def __init__(self, job: RowSettings, layout: Layout, model: ModelFiles) -> None:
        self._job, self._layout = job, layout
        template = load_tokenizer(model).chat_template
        self._variables = template.variables if template else set()

    def read(self, chunk: pa.Table) -> tuple[pa.Table, Layout, Problems]:
        requests: list[BatchRequest] = []
        problems: Problems = {}
        for index, request in enumerate(read_requests(chunk)):
            if isinstance(request, BatchRequest) and (refusal := self._refusal(request)):
                request = BadRequest(refusal)
            if isinstance(request, BadRequest):
                problems[index] = (ErrorCode.BAD_OPTION, str(request))
                request = BatchRequest(None, {}, {}, None)
            requests.append(request)
        options = {option: f"body.{option}" for option in self._job.sampling.columns}
        variables = {name: f"chat.{name}" for request in requests for name in request.chat_variables}
        columns = {"prompt": [request.prompt for request in requests]}
        for option, column in options.items():
            columns[column] = [request.options.get(option) for request in requests]
        for name, column in variables.items():
            default = self._job.input.chat_options.get(name)
            columns[column] = [request.chat_variables.get(name, default) for request in requests]
        layout = replace(
            self._layout,
            kind="json",
            prompt_columns={"prompt": "prompt"},
            option_columns=options,
            chat_columns=variables,
        )
        return pa.table({name: json_array(values) for name, values in columns.items()}), layout, problems

    def _refusal(self, request: BatchRequest) -> str | None:
        sampling = self._job.sampling
        if names := request.chat_variables.keys() - self._variables:
            return f"the model's chat template does not read {min(names)}"
        missing = request.options.keys() - sampling.columns.keys()
        if request.top_logprobs is not None and not sampling.logprobs:
            missing.add("logprobs")
        if (request.top_logprobs or 0) > sampling.top_logprobs:
            missing.add("top_logprobs")
        return f"this job's backend cannot honour {', '.join(sorted(missing))}" if missing else None


def read_requests(chunk: pa.Table) -> list[BatchRequest | BadRequest]:
    urls = cell_values(chunk, "url") if "url" in chunk.column_names else [None] * len(chunk)
    requests: list[BatchRequest | BadRequest] = []
    for url, body in zip(urls, cell_values(chunk, "body"), strict=True):
        try:
            requests.append(_read_request(url, body))
        except BadRequest as error:
            requests.append(error)
    return requests


def _read_request(url: Any, body: Any) -> BatchRequest:
    if not isinstance(body, dict):
        raise BadRequest(f"body should be a JSON object, not {body!r:.60}")
    body = {key: value for key, value in body.items() if value not in (None, _DEFAULTS.get(key))}
    if url is not None and not str(url).endswith("/completions"):
        raise BadRequest(f"url is {url!r:.60}, but only /v1/chat/completions and /v1/completions can run")
    is_chat = "prompt" not in body if url is None else url.endswith("/chat/completions")
    prompt = _take_prompt(body, is_chat)
    top_logprobs = _take_logprobs(body, is_chat)
    variables = _take_chat_variables(body) if is_chat else {}
    options = _constraint(body.pop("response_format", {"type": "text"}))
    for key, value in body.items():
        if key in _AS_THEY_ARE or key in _RENAMED:
            if options.setdefault(_RENAMED.get(key, key), value) != value:
                raise BadRequest("max_tokens and max_completion_tokens differ")
        elif key not in _NO_BEARING:
            raise BadRequest(f"body.{key} cannot be honoured: {value!r:.60}")
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if type(options.get("seed")) is int:
        options["seed"] %= 2**63  # OpenAI's may be negative
    return BatchRequest(prompt, options, variables, top_logprobs)


def _take_prompt(body: Json, is_chat: bool) -> Any:
    key = "messages" if is_chat else "prompt"
    if (prompt := body.pop(key, None)) is None:
        raise BadRequest(f"body has no {key}")
    if is_chat != (isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt)):
        raise BadRequest(f"body.{key} should be {'a list of messages' if is_chat else 'text or token ids'}")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) and not is_chat:
        if len(prompt) > 1:
            raise BadRequest("body.prompt holds several prompts: give each a line of its own")
        return prompt[0]
    return prompt


def _take_logprobs(body: Json, is_chat: bool) -> int | None:
    wanted = body.pop("logprobs", False)
    num_top = body.pop("top_logprobs", 0) if is_chat else wanted
    if wanted is False and not num_top:
        return None
    count = str(num_top).removesuffix(".0")
    if count not in map(str, range(21)) or (is_chat and wanted is not True):
        raise BadRequest("a chat takes logprobs: true and top_logprobs from 0 to 20, and text logprobs from 0 to 20")
    return int(count)


def _take_chat_variables(body: Json) -> Json:
    variables = body.pop("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise BadRequest("body.chat_template_kwargs should be a JSON object")
    variables = variables | {key: body.pop(key) for key in _CHAT_VARIABLES & body.keys()}
    if body.get("tool_choice") == "none":  # a model that is shown no tools calls none
        del body["tool_choice"]
        variables.pop("tools", None)
    tools = variables.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
            raise BadRequest(f"body.tools: only functions can be called, not {tool!r:.60}")
        if tool["function"].get("strict"):
            raise BadRequest("body.tools: strict cannot be honoured, as a call's arguments are not constrained")
    if not tools:
        body.pop("parallel_tool_calls", None)
    return variables


def _constraint(response_format: Any) -> Json:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise BadRequest(f"body.response_format should be text, json_object or json_schema: {response_format!r:.60}")
