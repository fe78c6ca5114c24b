"""How answers are decoded. An option means the same on every backend."""

import json
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    WithJsonSchema,
    model_validator,
)

from tokenmill.job.section import Effect, OneOrMore, Section

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]


def _with_null_named(schema: dict[str, Any]) -> dict[str, Any]:
    """In YAML's `type: [string, null]`, the word has become a null."""
    if isinstance(types := schema.get("type", ""), list):
        return schema | {"type": ["null" if name is None else name for name in types]}
    return schema if types is not None else schema | {"type": "null"}


def _as_json_text(schema: Any) -> Any:
    if isinstance(schema, dict):
        return json.dumps(json.loads(json.dumps(schema), object_hook=_with_null_named))
    try:
        is_object = isinstance(schema, str) and isinstance(json.loads(schema), dict)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        raise ValueError("should be a JSON schema, as a mapping or as the JSON text of one")
    return schema


JsonText = Annotated[
    str, BeforeValidator(_as_json_text), WithJsonSchema({"anyOf": [{"type": "object"}, {"type": "string"}]})
]

# These shape the result files or are settled once, so they cannot vary by row.
JOB_WIDE_OPTIONS = frozenset(
    {"logprobs", "top_logprobs", "prompt_logprobs", "tempered_logprobs", "from_model", "columns"}
)
CONSTRAINTS = ("json_schema", "regex", "choices")
_RANDOMISING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")


class Sampling(Section):
    """Decoding. Any option but those for log-probabilities can come from the input: `max_tokens: {column: budget}`."""

    max_tokens: Annotated[int, Effect.BOUND] = Field(256, ge=0, lt=2**31)
    """The most tokens to generate, cut to the room left in the context. 0 only scores the prompt."""
    min_tokens: int = Field(0, ge=0, lt=2**31)
    """EOS and `stop_ids` cannot be chosen before this many tokens."""
    n: int | None = Field(None, ge=1, le=65536)
    """Answers per row. By default 1, or every beam."""
    from_model: bool = False
    """Start from the `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` in generation_config.json."""
    temperature: NonNegativeFloat | None = None
    """0 is always greedy. Unset, it is 1 if `top_k`, `top_p` or `min_p` is set, and otherwise 0."""
    top_k: int | None = Field(None, ge=1, lt=2**31)
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Sample among tokens at least this many times as likely as the likeliest."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Hashed with `row` and `sample` into the seed of each answer."""
    beam_width: int = Field(1, ge=1, le=1024)
    """Above 1, beam search."""
    length_penalty: float = 1.0
    """Beams are ranked by log-probability / length ** `length_penalty`."""
    repetition_penalty: PositiveFloat = 1.0
    """Scales down the logits of tokens in the prompt or the answer, as in transformers."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the answer already holds."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the answer holds it."""
    stop: OneOrMore[Text] = ()
    """Strings that end an answer, wherever the token boundaries fall."""
    stop_ids: OneOrMore[TokenId] = ()
    """Token ids that end an answer, besides EOS."""
    stop_sequences: tuple[Annotated[tuple[TokenId, ...], Field(min_length=1)], ...] = ()
    """Runs of token ids that end an answer."""
    ignore_eos: bool = False
    """Generate past EOS. The other stops still apply."""
    keep_stop: bool = False
    """Keep the EOS or stop that ended an answer."""
    json_schema: JsonText | None = None
    """Answers are JSON that follows this schema, given as a mapping or as JSON text."""
    regex: Text | None = None
    """Answers match this regular expression."""
    choices: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """Each answer is one of these strings."""
    timeout_seconds: Annotated[PositiveFloat | None, Effect.BOUND] = None
    """A row that has run for this long becomes an error row."""
    logprobs: bool = False
    """Write the log-probability of each chosen token, and their sum."""
    top_logprobs: NonNegativeInt = Field(0, le=1024)
    """Write this many of the likeliest tokens at each position, with their log-probabilities."""
    prompt_logprobs: bool = False
    """Write log-probabilities for the prompt too; with `top_logprobs`, also its likeliest tokens."""
    tempered_logprobs: bool = False
    """Divide the logits by the temperature first. By default log-probabilities are the model's raw ones."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The options that come from the input, and the column of each: what `{column: name}` is short for."""

    @property
    def num_samples(self) -> int:
        return self.n or self.beam_width

    @property
    def effective_temperature(self) -> float:
        """0 means greedy."""
        if self.temperature is not None:
            return self.temperature
        return float(any(getattr(self, option) is not None for option in _RANDOMISING_OPTIONS))

    @property
    def is_constrained(self) -> bool:
        return any(self.uses(option) for option in CONSTRAINTS)

    def ending_ids(self, eos_ids: tuple[int, ...]) -> tuple[int, ...]:
        """The single tokens that end an answer, given the model's EOS ids."""
        return self.stop_ids if self.ignore_eos else eos_ids + self.stop_ids

    def uses(self, name: str) -> bool:
        """Whether any row may have this option at other than its default."""
        return name in self.columns or super().uses(name)

    def for_scoring(self) -> "Sampling":
        """What an engine needs in order to score given answers too."""
        return self.model_copy(update={"logprobs": True, "prompt_logprobs": True})

    def for_row(self, overrides: dict[str, Any]) -> "Sampling":
        """These options with one row's own values, validated together."""
        return Sampling.model_validate({**dict(self), **overrides, "columns": {}})

    @model_validator(mode="before")
    @classmethod
    def _gather_columns(cls, options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        columns = {
            option: str(value["column"])
            for option, value in options.items()
            if isinstance(value, dict) and set(value) == {"column"} and option in cls.model_fields
        }
        if not columns:
            return options
        fixed = {option: value for option, value in options.items() if option not in columns}
        return {**fixed, "columns": {**fixed.get("columns", {}), **columns}}

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "Sampling":
        for option in self.columns:
            if option in JOB_WIDE_OPTIONS or option not in Sampling.model_fields:
                raise ValueError(f"{option} cannot come from a column")
        if sum(option is not None for option in (self.json_schema, self.regex, self.choices)) > 1:
            raise ValueError("give only one of json_schema, regex and choices")
        may_sample = self.from_model or not self.columns.keys().isdisjoint({*_RANDOMISING_OPTIONS, "beam_width"})
        if self.beam_width > 1:
            if self.effective_temperature > 0:
                raise ValueError("beam search does not sample: remove temperature, top_k, top_p and min_p")
            if self.is_constrained:
                raise ValueError("beam search cannot be combined with json_schema, regex or choices")
            if self.num_samples > self.beam_width:
                raise ValueError(f"n is {self.n}, but there are only {self.beam_width} beams")
        elif self.num_samples > 1 and self.effective_temperature == 0 and not may_sample:
            raise ValueError(f"greedy decoding would give the same answer {self.n} times: set a temperature")
        if self.min_tokens > self.max_tokens and "max_tokens" not in self.columns:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.max_tokens == 0 and not self.prompt_logprobs:
            raise ValueError(
                "max_tokens: 0 generates nothing: set prompt_logprobs: true to score the prompts, "
                "or remove it and set input.answer to score given answers"
            )
        return self
