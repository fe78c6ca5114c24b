"""Real requests through a job's engine, in its own process and under its own launcher."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.cluster.placement import Place
from tokenmill.engine_process.local import LocalEngine
from tokenmill.errors import InvalidJob, TokenmillError
from tokenmill.executors.backends import get_backend
from tokenmill.executors.batches import REQUESTS, TOKEN_IDS
from tokenmill.executors.protocol import Setup
from tokenmill.inputs.layout import lay_out
from tokenmill.job.sampling import Sampling
from tokenmill.job.spec import RowSettings
from tokenmill.rows.prepare import Preparer
from tokenmill.tools.doctor.finding import Finding

QUESTION = "What is the capital of France? Answer in one word."
ANSWER_TOKENS = 8
EOS_PATIENCE_TOKENS = 128
LONGEST_TRIED_ON_GPUS, LONGEST_TRIED_ON_CPU = 2**17, 2**10


class RequestFailed(TokenmillError):
    """The engine answered a plain request with an error."""


def try_engine(setup: Setup, place: Place) -> Iterator[Finding]:
    descriptor, name = tempfile.mkstemp(prefix="tokenmill-doctor-", suffix=".log")
    os.close(descriptor)
    log, started = Path(name), time.monotonic()
    setup = _with_trial_sampling(setup)
    try:
        with LocalEngine(setup, get_backend(setup.engine.backend).inspect(setup), place, log) as engine:
            context = f"a context of {engine.limits.max_sequence_tokens:,} tokens"
            yield Finding("engine", "ok", f"loaded in {time.monotonic() - started:.1f} s, with {context}")
            trial = EngineTrial(engine, setup)
            yield trial.greedy()
            yield trial.sampling()
            yield trial.eos()
            yield trial.long_rows(LONGEST_TRIED_ON_GPUS if place.gpus else LONGEST_TRIED_ON_CPU)
    except TokenmillError as error:
        remedy = "If memory ran out, lower engine.kv_fraction or engine.max_batch_tokens, or shard the model more"
        yield Finding("engine", "FAIL", f"{error}\nAll that it printed is in {log}\n{remedy}")
    else:
        log.unlink()


def _with_trial_sampling(setup: Setup) -> Setup:
    """The job's engine, ready for the options that the requests vary. Not every engine can sample by a seed."""
    greedy = ("ignore_eos", "stop_ids")
    sampled, plain = (
        setup.model_copy(update={"sampling": Sampling(keep_stop=True, columns={name: name for name in options})})
        for options in ((*greedy, "temperature", "seed"), greedy)
    )
    try:
        get_backend(setup.engine.backend).inspect(sampled)
    except InvalidJob:
        return plain
    return sampled


class EngineTrial:
    def __init__(self, engine: LocalEngine, setup: Setup) -> None:
        self._engine, self._setup = engine, setup
        self._tokenizer = tokenizer = load_tokenizer(setup.model) if setup.model.tokenizer_folder else None
        if tokenizer is None:
            prompt = [token % engine.limits.vocab_size for token in range(100, 108)]
        elif tokenizer.chat_template:
            (prompt,) = tokenizer.encode([tokenizer.render_chat([{"role": "user", "content": QUESTION}])], is_chat=True)
        else:
            (prompt,) = tokenizer.encode([QUESTION])
        self._prompt = prompt[-max(1, engine.limits.max_prompt_tokens // 2) :]
        self._ask(ignore_eos=True)  # so that all that follow find the prompt cached, and so round alike

    def greedy(self) -> Finding:
        first, second = (self._ask(ignore_eos=True)["output_ids"] for _ in range(2))
        if first == second:
            return Finding("greedy", "ok", f"twice the same: {self._show(first)}")
        remedy = "Try another GPU or engine.cuda_graphs: false, and build a TensorRT engine again on this kind of GPU"
        return Finding("greedy", "FAIL", f"first {self._show(first)}, then {self._show(second)}. {remedy}")

    def sampling(self) -> Finding:
        if "temperature" not in self._setup.sampling.columns:
            return Finding("sampling", "note", "not tried: this engine does not sample, or has no seed for each row")
        first, again, other = (
            self._ask(temperature=5.0, seed=seed, ignore_eos=True)["output_ids"] for seed in (1, 1, 2)
        )
        if first == again != other:
            return Finding("sampling", "ok", "the same seed gave the same answer, and another seed another")
        fault = "one seed gave two answers" if first != again else "two seeds gave the same answer"
        remedy = "This backend does not honour seeds: use another release or backend"
        return Finding("sampling", "FAIL", f"{fault}. {remedy}")

    def eos(self) -> Finding:
        """A model may never choose EOS, so a token that it does choose is also made a stop."""
        stop = self._ask(ignore_eos=True)["output_ids"][0]
        before = self._engine.stats().generated_tokens  # an answer that ran on may come back cut
        stopped = self._ask(ignore_eos=True, stop_ids=[stop])
        ran_on = self._engine.stats().generated_tokens - before >= ANSWER_TOKENS
        line = self._ask(max_tokens=EOS_PATIENCE_TOKENS)
        eos_ids, ids = list(self._setup.model.eos_ids), line["output_ids"]
        if ran_on or stopped["output_ids"] != [stop] or set(ids[:-1]) & set(eos_ids):
            remedy = "Every answer would run to max_tokens: use another release or backend"
            return Finding("EOS", "FAIL", f"the engine ran past a token that should have ended the answer. {remedy}")
        if line["finish_reason"] == "stop":
            return Finding("EOS", "ok", f"the answer ended at one of {eos_ids}: {self._show(ids)}")
        remedy = "That is usual for a base model; for a chat model, check engine.tokenizer and engine.eos_ids"
        return Finding("EOS", "note", f"stops work, but none of {eos_ids} came in {len(ids)} tokens. {remedy}")

    def long_rows(self, longest_tried: int) -> Finding:
        limit, token = self._engine.limits.max_prompt_tokens, self._prompt[-1]
        length = min(limit, longest_tried)
        try:
            self._ask([token] * length, max_tokens=1, ignore_eos=True)
        except RequestFailed as error:
            remedy = "Raise engine.kv_fraction or engine.kv_tokens, or lower engine.max_sequence_tokens"
            return Finding("long rows", "FAIL", f"a prompt of {length:,} tokens should fit, but {error}\n{remedy}")
        settings = RowSettings(engine=self._setup.engine)
        rows = pa.table({"input_ids": pa.array([[token] * (limit + 1)], TOKEN_IDS)})
        preparer = Preparer(settings, lay_out(rows.schema, set(), settings), self._setup.model, self._engine.limits)
        (code,) = preparer.prepare(rows.append_column("row", pa.array([0]))).errors["error_code"].to_pylist()
        return Finding("long rows", "ok", f"{length:,} prompt tokens ran, and {limit + 1:,} are an error row ({code})")

    def _ask(self, prompt: list[int] | None = None, max_tokens: int = ANSWER_TOKENS, **options: Any) -> dict[str, Any]:
        prompt = prompt or self._prompt
        max_tokens = min(max_tokens, self._engine.limits.max_sequence_tokens - len(prompt))
        request = {"row": 0, "input_ids": prompt, "max_tokens": max_tokens, "options": json.dumps(options)}
        self._engine.submit(pa.RecordBatch.from_pylist([request], schema=REQUESTS))
        while not (lines := self._engine.poll(1.0).to_pylist()):
            pass  # an engine that stalls raises
        line: dict[str, Any] = lines[0]
        if line["finish_reason"] == "error":
            raise RequestFailed(f"the engine answered {line['error_code']}: {line['error']}")
        return line

    def _show(self, ids: list[int]) -> str:
        return repr(self._tokenizer.decode([ids])[0]) if self._tokenizer else str(ids)
