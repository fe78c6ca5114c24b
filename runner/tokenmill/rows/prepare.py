"""Turns a chunk of input rows into requests. A bad row becomes an error here, and never reaches an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.generation import settle_sampling
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import ErrorCode, InvalidJob
from tokenmill.executors.batches import ANSWERS, REQUESTS, completion_schema, error_completion, pack_completions
from tokenmill.executors.protocol import Limits
from tokenmill.inputs.arrays import Flags, Int64s, Ragged, offsets_of, ranges
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import RowSettings
from tokenmill.rows.answers import AnswerReader
from tokenmill.rows.openai_requests import BatchReader
from tokenmill.rows.options import OptionReader, RowOptions
from tokenmill.rows.prompts import Problems, PromptReader, Prompts
from tokenmill.rows.transcripts import pack_chats


@dataclass(frozen=True)
class Prepared:
    """Each row of the chunk is in `requests` or in `errors`, in the chunk's order."""

    requests: pa.RecordBatch
    errors: pa.RecordBatch
    """Completions, to be finished like an executor's."""
    chunk: pa.Table
    facts: pa.Table
    """For each row of the chunk: `prompt` as it runs (null on a bad row), `options`, `num_samples` and `truncated`.

    With `input.answer` also `is_scored`, and with `output.messages` its `chat`.
    """


def check_model_fits(job: RowSettings, layout: Layout, model: ModelFiles) -> None:
    """Refuse now what would fail every row."""
    if job.rollout or not (layout.is_text or job.output.text or job.sampling.uses("stop")):
        return
    tokenizer = load_tokenizer(model)
    if job.input.chat_options and (layout.kind == "text" or isinstance(job.input.template, str)):
        raise InvalidJob(
            "input.chat_options: the prompts are plain text, which gets no chat template. "
            "To make chats of them, write input.template as a list of role and content"
        )
    if job.input.chat_options and tokenizer.chat_template:
        tokenizer.chat_template.check_options(job.input.chat_options)
    is_chat = layout.kind == "chat" or (layout.is_prompt_a_list and layout.is_text)
    if (is_chat or isinstance(job.input.template, tuple)) and tokenizer.chat_template is None:
        raise InvalidJob(
            f"the prompts are chat messages, but {job.engine.tokenizer or job.engine.model} has no chat template. "
            "Use an instruction-tuned model, or make plain text of the messages with input.template"
        )


class Preparer:
    def __init__(
        self, job: RowSettings, layout: Layout, model: ModelFiles, limits: Limits, now: datetime | None = None
    ) -> None:
        """Some chat templates print the date, so all attempts of a job give the same `now`."""
        check_model_fits(job, layout, model)
        self._job, self._limits = job, limits
        self._layout, self._model, self._now = layout, model, now or datetime.now()
        self._readers = self._readers_for(layout)
        self._batch = BatchReader(job, layout, model) if layout.kind == "openai" else None
        self._answers = AnswerReader(job, layout, model, limits.vocab_size) if layout.answer_column else None
        self._bos_id = load_tokenizer(model).bos_id if layout.is_text else None
        self._error_schema = completion_schema(job.engine_sampling)

    def prepare(self, chunk: pa.Table | pa.RecordBatch, on_row: Callable[[], None] = lambda: None) -> Prepared:
        """`on_row` is called before each row that may meet a template, and so take up to a second."""
        chunk = pa.table(chunk)
        (prompts, options), limits = self._read(chunk, on_row), self._limits
        ids, lengths, bad_prompts = prompts.ids, prompts.ids.lengths, self._bad_ids(prompts.ids) | prompts.problems
        answers = self._answers.read(chunk, prompts, bad_prompts) if self._answers else None
        given = answers.longest if answers else np.zeros(len(chunk), np.int64)  # the room that given answers take
        if answers:
            ids, lengths = ids.cut(np.zeros_like(lengths), lengths - answers.overlap), lengths - answers.overlap
            options.max_tokens[given > 0] = 0
            options.num_samples[given > 0] = [len(each) for each in answers.ids if each]
        room = min(limits.max_sequence_tokens, limits.cache_tokens)
        longest = np.minimum(limits.max_prompt_tokens, room - (options.max_tokens > 0)) - given
        too_long = lengths > longest

        # Where a row has several problems, the one added last is reported.
        problems: Problems = {index: (ErrorCode.BAD_OPTION, message) for index, message in options.problems.items()}
        # Truncation cannot help a prompt that its answer leaves no room.
        is_refused = too_long if self._job.input.too_long == "error" else too_long & (longest < 1)
        for index in np.flatnonzero(is_refused).tolist():
            length = None if index in prompts.partial else lengths[index]
            problems[index] = (ErrorCode.PROMPT_TOO_LONG, self._why_too_long(length, longest[index], given[index]))
        problems |= dict.fromkeys(
            np.flatnonzero(lengths == 0).tolist(), (ErrorCode.EMPTY_PROMPT, "the prompt is empty")
        )
        problems |= (answers.problems if answers else {}) | bad_prompts
        is_bad = np.zeros(len(chunk), np.bool_)
        is_bad[list(problems)] = True

        # A truncated prompt leaves room for its answer, up to half of the context.
        answer = np.minimum(options.max_tokens, room // 2)
        kept = np.where(too_long, np.minimum(longest, room - answer), lengths)
        kept[is_bad] = 0
        truncated = too_long & ~is_bad
        prompt_ids = self._truncate(ids, kept, truncated).to_ids(nulls=is_bad)

        rows, texts = chunk["row"].to_numpy(), pa.array(options.texts, pa.string())
        max_tokens = np.minimum(options.max_tokens, limits.max_sequence_tokens - kept).astype(np.int32)
        score_from = np.where(self._job.sampling.prompt_logprobs, 0, kept).astype(np.int32)
        requests = pa.record_batch([rows, prompt_ids, max_tokens, texts, score_from], schema=REQUESTS)
        facts = {"prompt": prompt_ids, "options": texts, "num_samples": options.num_samples, "truncated": truncated}
        if answers:
            requests = requests.append_column(ANSWERS, pa.array(answers.ids, ANSWERS.type))
            facts["is_scored"] = given > 0
        if self._layout.transcript:
            facts["chat"] = pack_chats(prompts.chats, len(chunk), load_tokenizer(self._model))
        errors = [error_completion(int(rows[index]), *problems[index]) for index in sorted(problems)]
        return Prepared(
            requests=requests.filter(pa.array(~is_bad)) if problems else requests,
            errors=pack_completions(errors, self._error_schema),
            chunk=chunk,
            facts=pa.table(facts),
        )

    def _readers_for(self, layout: Layout) -> tuple[PromptReader, OptionReader]:
        prompts = PromptReader(self._job, layout, self._model, self._limits.max_prompt_tokens, self._now)
        return prompts, OptionReader(settle_sampling(self._job.sampling, self._model), layout)

    def _read(self, chunk: pa.Table, on_row: Callable[[], None]) -> tuple[Prompts, RowOptions]:
        readers, problems = self._readers, Problems()
        if self._batch:
            chunk, layout, problems = self._batch.read(chunk)
            readers = self._readers_for(layout)
        prompts = readers[0].read(chunk, on_row)
        prompts.problems.update(problems)
        return prompts, readers[1].read(chunk)

    def _why_too_long(self, length: int | None, longest: int, given: int) -> str:
        if given and longest < 1:
            return f"an answer has {given:,} tokens, which leaves the prompt no room"
        beside = f"beside an answer of {given:,} tokens, " if given else ""
        size = f"far more than {longest:,}" if length is None else f"{length:,}"
        why = ", as the KV cache holds no more" if self._limits.cache_tokens < self._limits.max_sequence_tokens else ""
        return f"{beside}the prompt has {size} tokens, and the limit is {longest:,}{why}; see input.too_long"

    def _bad_ids(self, ids: Ragged) -> Problems:
        values, vocab_size = ids.values, self._limits.vocab_size
        is_float = values.dtype.kind == "f"
        if not len(values) or (not is_float and values.min() >= 0 and int(values.max()) < vocab_size):
            return {}
        is_good = (values >= 0) & (values < vocab_size)
        positions = np.flatnonzero(~(is_good & (values == np.floor(values)) if is_float else is_good))
        rows, firsts = np.unique(ids.rows_of(positions), return_index=True)
        problems: Problems = {}
        for row, position in zip(rows.tolist(), positions[firsts], strict=True):
            value = "null" if np.isnan(values[position]) else str(values[position]).removesuffix(".0")
            message = (
                f"token {position - ids.offsets[row]} is {value}, but the vocabulary's ids are 0 to {vocab_size - 1}"
            )
            problems[row] = (ErrorCode.BAD_TOKEN_ID, message)
        return problems

    def _truncate(self, ids: Ragged, kept: Int64s, truncated: Flags) -> Ragged:
        if self._job.input.too_long != "keep_end" or not truncated.any():
            return ids.cut(np.zeros_like(kept), kept)
        offsets = offsets_of(kept)
        values = ids.values[ranges(ids.offsets[1:] - kept, kept)]
        if self._bos_id is not None:  # a text keeps the BOS that it was given
            rows = np.flatnonzero(truncated)
            values[offsets[rows[ids.values[ids.offsets[rows]] == self._bos_id]]] = self._bos_id
        return Ragged(values, offsets)
