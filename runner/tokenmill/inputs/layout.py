"""Decides what each input column is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import find_field, holds_json, split_path
from tokenmill.inputs.template import Template, variable_name
from tokenmill.job.diagnostics import did_you_mean
from tokenmill.job.sampling import JOB_WIDE_OPTIONS, Sampling
from tokenmill.job.spec import RowSettings

PromptKind = Literal["ids", "text", "chat", "json", "template", "rollout", "openai"]

# All are reserved in every job, so that a column called `logprobs` is never an earlier job's.
RESULT_COLUMNS = frozenset(
    {"row", "sample", "output_ids", "output_text", "finish_reason", "error_code", "error"}
    | {"num_prompt_tokens", "num_output_tokens", "logprobs", "cumulative_logprob", "top_ids", "top_logprobs"}
    | {"prompt_logprobs", "prompt_top_ids", "prompt_top_logprobs"}
)
TRANSCRIPT_COLUMNS = ("messages", "tools", "chat_template_kwargs")
"""What `output.messages` may add, by TRL's names."""
# Beside those, TRL would train on a carried column with one of these names.
_TRAINING_COLUMNS = {
    *TRANSCRIPT_COLUMNS,
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "conversations",
    "input_ids",
    "labels",
}
MASK = "attention_mask"
_ID_NAMES = ("input_ids", "prompt_token_ids", "prompt_ids", "token_ids")
LIST_NAMES = (*_ID_NAMES, "messages")
"""Strings in these columns are lists written as JSON, never prompts to be tokenised as they are."""
PROMPT_NAMES = (*LIST_NAMES, "tokens", "prompt", "text")
_SHAREGPT_NAMES = ("conversations", "conversation")
_BODY_OPTIONS = sorted(Sampling.model_fields.keys() - JOB_WIDE_OPTIONS - {"beam_width"})
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@dataclass(frozen=True)
class Layout:
    """All that a rank needs to know of the input. Columns go by the names that they have in windows and results."""

    schema: pa.Schema
    """The columns that are read. A window has `row` in front of them, and may hold its ids in a narrower type."""
    input_names: tuple[str, ...]
    """What the input calls each of them: a column, or a dotted path into one."""
    sources: pa.Schema
    """The input's columns that those come from."""
    kind: PromptKind
    """A `json` prompt is ids, text or chat from row to row. An `openai` one is the body of a line of a batch file."""
    prompt_columns: dict[str, str]
    """The prompt's one column, a template's in the order of their use, or all for a rollout; by the job's names."""
    mask_column: str | None
    option_columns: dict[str, str]
    """The column of each sampling option that varies by row."""
    chat_columns: dict[str, str]
    """The column of each chat option that varies by row."""
    carried: tuple[str, ...]
    is_text: bool
    """Whether the prompts need a tokenizer."""
    transcript: tuple[str, ...] = ()
    """The result columns that `output.messages` adds."""
    answer_column: str | None = None
    may_generate: bool = False
    """Whether a row whose answer is null is generated, as a rollout's call is. Otherwise it is an error row."""

    @property
    def prompt_column(self) -> str:
        return next(iter(self.prompt_columns.values()))

    @property
    def is_prompt_a_list(self) -> bool:
        """Whether a string in the prompt's column is ids or a chat written as text."""
        return self.kind == "json" and _last_key(next(iter(self.prompt_columns))) in LIST_NAMES


def lay_out(schema: pa.Schema, partition_keys: set[str], job: RowSettings) -> Layout:
    fields = {field.name: field for field in schema}

    def require(name: str, setting: str) -> str:
        if (field := find_field(schema, name)) is None:
            raise _no_column(name, setting, _paths_near(name, schema))
        fields[name] = field
        return name

    options = {option: require(name, f"sampling.{option}") for option, name in job.sampling.columns.items()}
    if "max_tokens" not in job.sampling.model_fields_set and (lengths := _benchmark_lengths(schema)):
        options.setdefault("max_tokens", lengths)

    chat = {option: require(name, f"input.chat_options.{option}") for option, name in job.input.chat_columns.items()}

    answer = job.input.answer and require(job.input.answer, "input.answer")

    kind: PromptKind
    if job.rollout:
        prompt = {name: name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)}
        kind, options = "rollout", {}
    elif job.input.template is not None:
        variables = {variable_name(name): name for name in schema.names} | {
            name: name for name in schema.names if name.isidentifier()
        }
        used = Template(job.input.template).columns(list(variables))
        if unknown := [name for name in used if name not in variables]:
            raise _no_column(unknown[0], "input.template", list(variables))
        prompt = {name: variables[name] for name in used}
        kind = "template"
    elif job.input.column is None and answer is None and _is_batch_file(schema):
        if chat or set(options.values()) - {"body"}:
            raise InvalidJob("in an OpenAI batch file no option comes from a column: each line's body has its own")
        prompt = {name: name for name in ("body", "url") if name in fields}
        kind, options = "openai", dict.fromkeys(_BODY_OPTIONS, "body")
    else:
        taken = {MASK, "tools", answer or "", *partition_keys, *options.values(), *chat.values()}
        column = job.input.column or _evident_prompt(schema, taken)
        prompt = {column: require(column, "input.column")}
        if (found := _prompt_kind(fields[column], is_named=True)) is None:
            raise InvalidJob(
                f"input.column: {column} is {fields[column].type}, but a prompt is a list of integers, a string, "
                "or a list of messages with role and content. For anything else, write an input.template"
            )
        kind = found

    mask = _mask_of(next(iter(prompt)), kind, schema) if kind in ("ids", "json") else None
    mask = mask and require(mask, "input.column")
    is_padded = mask is not None or job.input.pad_id is not None
    is_text = kind != "ids" and not (kind == "json" and (is_padded or _last_key(next(iter(prompt))) in _ID_NAMES))
    if is_text and is_padded:
        raise InvalidJob("input.pad_id: the prompts are text, not token ids")
    may_be_chat = isinstance(job.input.template, tuple) or (is_text and kind in ("chat", "json"))
    if may_be_chat and "tools" not in job.input.chat_options and "tools" not in prompt.values():
        beside_prompt = "" if kind == "template" else column.removesuffix(_last_key(column))
        if tools := next((path for path in ("tools", f"{beside_prompt}tools") if find_field(schema, path)), None):
            chat["tools"] = require(tools, "input.column")
    if job.output.columns is None:
        carried = [name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)]
    else:
        asked = [*job.output.columns, "custom_id"] if kind == "openai" else job.output.columns
        carried = [require(name, "output.columns") for name in dict.fromkeys(asked)]
    if job.output.messages and not may_be_chat and kind != "openai":
        raise InvalidJob(
            "output.messages: the prompts are not chats. To make chats of text, write input.template as a list of "
            "role and content"
        )
    transcript = _transcript_columns(job, kind, {*chat, *job.input.chat_options})

    used_names = {*prompt.values(), *options.values(), *chat.values(), *carried, mask, answer}
    needed = [name for name in fields if name in used_names]
    names = free_names(list(fields), RESULT_COLUMNS | _TRAINING_COLUMNS if transcript else RESULT_COLUMNS)
    sources = {split_path(name, schema.names)[0] for name in needed}
    return Layout(
        schema=pa.schema(fields[name].with_name(names[name]) for name in needed),
        input_names=tuple(needed),
        sources=pa.schema(field for field in schema if field.name in sources),
        kind=kind,
        prompt_columns={variable: names[name] for variable, name in prompt.items()},
        mask_column=mask,
        option_columns={option: names[name] for option, name in options.items()},
        chat_columns={option: names[name] for option, name in chat.items()},
        carried=tuple(names[name] for name in carried),
        is_text=is_text,
        transcript=transcript,
        answer_column=answer and names[answer],
    )


def _is_batch_file(schema: pa.Schema) -> bool:
    if not {"custom_id", "body"} <= set(schema.names) or not set(PROMPT_NAMES).isdisjoint(schema.names):
        return False
    return holds_json(schema.field("body")) or bool(pa.types.is_struct(schema.field("body").type))


def _transcript_columns(job: RowSettings, kind: PromptKind, chat_options: set[str]) -> tuple[str, ...]:
    """A batch file's results always have them, as its output file is made from them."""
    if kind == "openai":
        return TRANSCRIPT_COLUMNS
    has = {"messages": True, "tools": "tools" in chat_options, "chat_template_kwargs": chat_options - {"tools"}}
    return tuple(filter(has.get, has)) if job.output.messages else ()


def _no_column(name: str, setting: str, names: list[str]) -> InvalidJob:
    listing = ", ".join(names[:50])
    return InvalidJob(f"{setting}: the input has no column {name}.{did_you_mean(name, names)} It has: {listing}")


def _paths_near(path: str, schema: pa.Schema) -> list[str]:
    """The members of the record that the path goes wrong in, or else the columns."""
    while path := path.rpartition(".")[0]:
        if (field := find_field(schema, path)) is not None and pa.types.is_struct(field.type):
            return [f"{path}.{member.name}" for member in field.type]
    return list(schema.names)


def _last_key(path: str) -> str:
    return path.rpartition(".")[2]


def _prompt_kind(field: pa.Field, is_named: bool) -> PromptKind | None:
    """A column that the job or a convention names gets the benefit of the doubt: its rows are judged one by one."""
    if holds_json(field):
        return "json" if is_named else None
    if pa.types.is_string(field.type):
        return "json" if _last_key(field.name) in LIST_NAMES else "text"
    if not pa.types.is_list(field.type):
        return None
    item = field.type.value_type
    if pa.types.is_integer(item) or (is_named and (pa.types.is_floating(item) or pa.types.is_null(item))):
        return "ids"
    members = {member.name for member in item} if pa.types.is_struct(item) else set()
    has_messages = members >= {"role", "content"} or members >= {"from", "value"}
    return "chat" if has_messages or (is_named and isinstance(item, pa.JsonType)) else None


def _evident_prompt(schema: pa.Schema, taken: set[str]) -> str:
    free = [field for field in schema if field.name not in taken and not _PANDAS_INDEX.fullmatch(field.name)]
    candidates: list[str] = [field.name for field in free if _prompt_kind(field, field.name in PROMPT_NAMES)]
    conventional = [name for name in candidates if name.lower() in PROMPT_NAMES]
    if {"output_ids", "finish_reason"} <= set(schema.names):  # an earlier job's prompts, or its answers?
        candidates = [name for name in candidates if name not in ("finish_reason", "error_code", "error")]
    elif "input_ids" in candidates:
        return "input_ids"
    elif len(conventional) == 1:
        return conventional[0]
    elif not conventional and (chat := _only_chat(free, candidates)):
        return chat
    if len(candidates) == 1 and _stands_alone(schema.field(candidates[0]), free):
        return candidates[0]
    columns = ", ".join(f"{field.name} ({field.type})" for field in list(schema)[:50])
    if candidates:
        listing = ", ".join(map(repr, candidates))
        raise InvalidJob(
            f"input.column: say which column is the prompt. The candidates are {listing}. The input has: {columns}"
        )
    raise InvalidJob(f"input.column: no column holds token ids, text or chat messages. The input has: {columns}")


def _only_chat(fields: list[pa.Field], candidates: list[str]) -> str | None:
    """ShareGPT's column; or, where nothing else could be the prompt, one whose type does not show what it holds."""
    chats = [field.name for field in fields if _prompt_kind(field, is_named=True) in ("chat", "json")]
    chats = [name for name in chats if name in _SHAREGPT_NAMES or not candidates]
    return chats[0] if len(chats) == 1 else None


def _stands_alone(candidate: pa.Field, fields: list[pa.Field]) -> bool:
    """The only candidate may still be a key, or a headerless file's first row, or beside a prompt of an odd type."""
    others = [field for field in fields if field.name != candidate.name]
    if any(field.name.lower() in PROMPT_NAMES for field in others):
        return False
    if not pa.types.is_string(candidate.type):
        return True
    looks_like_key = re.fullmatch(r"(?i)(.*_)?(id|uuid|key)", candidate.name)
    has_header = all(re.fullmatch(r"[^\W\d][\w-]*", field.name) for field in fields)
    return has_header and not looks_like_key and not any(field.type.num_fields or holds_json(field) for field in others)


def _mask_of(prompt: str, prompt_kind: PromptKind, schema: pa.Schema) -> str | None:
    """`attention_mask` belongs to `input_ids` where there is one, as `chosen_attention_mask` to `chosen_input_ids`."""
    field = find_field(schema, prompt.replace("input_ids", MASK)) if prompt.endswith("input_ids") else None
    if field is None and "input_ids" not in schema.names and prompt != "output_ids":
        field = find_field(schema, MASK)
    if field is None:
        return None
    name, kind = str(field.name), field.type
    if pa.types.is_null(kind):
        return None
    if prompt_kind == "ids" and not (pa.types.is_list(kind) and pa.types.is_primitive(kind.value_type)):
        raise InvalidJob(f"the column {name} is {kind}, not a list of 0 and 1")
    return name


def _benchmark_lengths(schema: pa.Schema) -> str | None:
    """The column in which trtllm-bench or gptManagerBenchmark gives each answer's length."""
    names = set(schema.names)
    if {"task_id", "output_tokens"} <= names and pa.types.is_integer(schema.field("output_tokens").type):
        lengths = "output_tokens"
    elif {"input_ids", "output_len"} <= names and pa.types.is_integer(schema.field("output_len").type):
        lengths = "output_len"
    else:
        return None
    return None if "finish_reason" in names else lengths


def free_names(input_names: Sequence[str], reserved: frozenset[str]) -> dict[str, str]:
    """What each input column is called in the results."""
    taken, names = {*reserved, *input_names}, {}
    for name in input_names:
        free = name
        while name in reserved and free in taken:
            free = f"source_{free}"
        taken.add(free)
        names[name] = free
    return names
