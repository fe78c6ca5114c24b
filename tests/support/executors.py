"""A torch-free executor that answers at once, and misbehaves on request: `backend: support.executors:Echo`."""

import dataclasses
import json
import os
import signal
import time
from collections import deque
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import InvalidJob
from tokenmill.executors.batches import completion_schema, error_completion, pack_completions, splitmix64
from tokenmill.executors.limits import checkpoint_limits
from tokenmill.executors.protocol import ExecutorStats

FIRST_PLAIN_ID = 3  # the ids below are special in the tiny tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    """What `engine.options` may hold."""

    rows_per_step: int = 2048
    step_seconds: float = 0
    hurry_flag: str | None = None
    """Once this file exists, steps take no time. So a job lasts just as long as its test needs it to."""
    load_seconds: float = 0
    hoards_until_rows: int = 0
    """Until it has been given this many rows, it starts a step only if the rows for the next are waiting too."""
    limits: dict = dataclasses.field(default_factory=dict)
    """Those that turn out lower once loaded."""
    poison_id: int | None = None
    """Running a prompt with this id kills the process."""
    refused_id: int | None = None
    """A prompt with this id gets an error completion."""
    error_code: str = "engine_error"
    fault: str | None = None
    """At load: fail_to_load, hang_at_load, refuse_job. Later: crash, hang, spin, out_of_memory, fail_requests,
    answer_twice, lose_a_sample."""
    fault_after_rows: int = 0
    fault_times: int | None = None
    """How many lives of an engine misbehave in any of these ways, counted in `folder`. By default, all."""
    fault_on_gpu: str | None = None
    """Only the engine with this CUDA_VISIBLE_DEVICES has the fault."""
    folder: str | None = None
    """Each life of an engine writes `trace-<pid>` there, with a JSON line for each step."""


def answer(prompt, row, sample=0, *, max_tokens, vocab_size, seed=0):
    """The ids that `Echo` generates."""
    return _answers(*(np.array([n]) for n in (sum(prompt), row, sample, seed, max_tokens)), vocab_size)[0].as_py()


def _answers(prompt_sums, rows, samples, seeds, lengths, vocab_size):
    state = np.zeros(len(rows), np.uint64)
    for part in (seeds, rows, samples, prompt_sums):
        state = splitmix64(state ^ part.astype(np.uint64))
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    starts = (state % np.uint64(vocab_size)).astype(np.int32) - offsets[:-1]
    positions = (np.repeat(starts, lengths) + np.arange(offsets[-1], dtype=np.int32)).view(np.uint32)
    scattered = (positions * np.uint32(2654435761)) >> np.uint32(8)
    return pa.ListArray.from_arrays(offsets, (scattered % (vocab_size - FIRST_PLAIN_ID) + FIRST_PLAIN_ID).view("i4"))


class Echo:
    """Each step answers the next `rows_per_step` rows with `max_tokens` ids that depend on prompt, row and seed."""

    def __init__(self, setup):
        self._setup, self._options = setup, Options(**setup.engine.options)
        self._schema = completion_schema(setup.sampling)
        self._waiting, self._running, self._step_ends = deque(), None, 0
        self._steps = self._rows = self._tokens = 0
        if not self._draws_fault():
            self._options = dataclasses.replace(self._options, fault=None, poison_id=None, refused_id=None)
        self._fault = self._options.fault
        self._world = None
        if setup.engine.tensor_parallel > 1:
            from tokenmill.cluster.mpi import join_world

            self._world = join_world()
        self.is_leader = self._world is None or self._world.rank == 0
        self.limits = dataclasses.replace(checkpoint_limits(setup), **self._options.limits)
        time.sleep(10_000 if self._fault == "hang_at_load" else self._options.load_seconds)
        if self._fault == "fail_to_load":
            raise RuntimeError("the GPU has fallen off the bus")
        if self._fault == "refuse_job":
            raise InvalidJob("the model does not fit")

    def submit(self, requests):
        lengths = pc.list_value_length(requests["input_ids"]).to_numpy()
        assert lengths.min() > 0 and lengths.max() <= self.limits.max_prompt_tokens
        assert (lengths + requests["max_tokens"].to_numpy()).max() <= self.limits.max_sequence_tokens
        self._waiting.append(requests)

    def poll(self, timeout_seconds):
        nothing = pack_completions([], self._schema)
        if self._running is None and self._waiting and not self._is_hoarding():
            self._start_step()
        left = self._step_ends - time.monotonic()
        fault = self._fault if self._rows >= self._options.fault_after_rows else None
        if self._running is None or left > timeout_seconds or fault == "spin":
            time.sleep(timeout_seconds)
            return nothing
        time.sleep(max(left, 0))
        requests, self._running = self._running, None
        if fault == "crash" or self._holding(requests, self._options.poison_id).any():
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(10_000)
        if fault == "out_of_memory":
            raise MemoryError("CUDA out of memory")
        self._steps, self._rows = self._steps + 1, self._rows + len(requests)
        refused = self._holding(requests, self._options.refused_id) | (fault == "fail_requests")
        completions = self._complete(requests.filter(~refused) if refused.any() else requests)
        completions = completions[:-1] if fault == "lose_a_sample" else completions
        code = self._options.error_code
        errors = [error_completion(row, code, "refused") for row in requests["row"].to_numpy()[refused]]
        batches = [*self._stream(completions), *[completions] * (2 if fault == "answer_twice" else 1)]
        table = pa.Table.from_batches([*batches, pack_completions(errors, self._schema)])
        return table.combine_chunks().to_batches()[0]

    def cancel(self, rows):
        def without_them(requests):
            return requests.filter(~np.isin(requests["row"].to_numpy(), rows)) or None

        self._waiting = deque(filter(None, map(without_them, self._waiting)))
        self._running = self._running and without_them(self._running)

    def stats(self):
        samples = self._setup.sampling.num_samples
        return ExecutorStats(
            steps=self._steps,
            generated_tokens=self._tokens,
            running_sequences=len(self._running or ()) * samples,
            waiting_sequences=sum(map(len, self._waiting)) * samples,
        )

    def close(self):
        if self._world is not None:
            everyone_closed, self._world = self._world.Ibarrier(), None
            while not everyone_closed.Test():
                time.sleep(0.02)

    def _draws_fault(self):
        options = self._options
        if options.fault_on_gpu not in (None, os.environ.get("CUDA_VISIBLE_DEVICES")):
            return False
        for number in range(options.fault_times or 0):
            try:
                Path(options.folder, f"fault-{number}").touch(exist_ok=False)
                return True
            except FileExistsError:
                continue
        return options.fault_times is None

    def _is_hoarding(self):
        waiting, options = sum(map(len, self._waiting)), self._options
        return waiting < 2 * options.rows_per_step and self._rows + waiting < options.hoards_until_rows

    def _start_step(self):
        batches, room = [], self._options.rows_per_step
        while self._waiting and room:
            batch = self._waiting.popleft()
            batches.append(batch[:room])
            if len(batch) > room:
                self._waiting.appendleft(batch[room:])
            room -= len(batches[-1])
        self._running = pa.Table.from_batches(batches).combine_chunks().to_batches()[0]
        is_hurried = self._options.hurry_flag and os.path.exists(self._options.hurry_flag)
        self._step_ends = time.monotonic() + (0 if is_hurried else self._options.step_seconds)
        if self._options.folder:
            step = {"rows": self._running["row"].to_pylist(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}
            with Path(self._options.folder, f"trace-{os.getpid()}").open("a") as trace:
                print(json.dumps(step), file=trace)

    @staticmethod
    def _holding(requests, token_id):
        holds = np.zeros(len(requests), bool)
        if token_id is not None:
            prompts = requests["input_ids"]
            holds[pc.list_parent_indices(prompts).to_numpy()[prompts.flatten().to_numpy() == token_id]] = True
        return holds

    def _complete(self, requests):
        if not len(requests):
            return pack_completions([], self._schema)
        options = pc.fill_null(requests["options"], "{}").dictionary_encode()
        samplings = [self._setup.sampling.for_row(json.loads(text)) for text in options.dictionary.to_pylist()]
        counts, seeds = np.array([(each.num_samples, each.seed) for each in samplings])[options.indices.to_numpy()].T
        of_row = np.repeat(np.arange(len(requests)), counts)
        samples = np.arange(len(of_row)) - (np.cumsum(counts) - counts)[of_row]
        offsets = requests["input_ids"].offsets.to_numpy()
        sums = np.add.reduceat(requests["input_ids"].flatten().to_numpy(), offsets[:-1] - offsets[0], dtype=np.int64)
        rows, lengths = (requests[name].to_numpy()[of_row] for name in ("row", "max_tokens"))
        self._tokens += int(lengths.sum())
        seconds = pa.repeat(pa.scalar(self._options.step_seconds, pa.float32()), len(rows))
        columns = {
            "row": rows,
            "sample": samples,
            "output_ids": _answers(sums[of_row], rows, samples, seeds[of_row], lengths, self.limits.vocab_size),
            "finish_reason": pa.repeat("length", len(rows)),
            "first_token_seconds": seconds,
            "latency_seconds": seconds,
        }
        arrays = [columns.get(field.name, pa.nulls(len(rows), field.type)) for field in self._schema]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def _stream(self, completions):
        if self._setup.streaming:
            lines = completions.select(["row", "sample", "output_ids"]).to_pylist()
            tokens = [line | {"output_ids": [token]} for line in lines for token in line["output_ids"]]
            yield pack_completions(tokens, self._schema)


def read_traces(folder):
    """The steps of each life of each engine."""
    return [list(map(json.loads, path.read_text().splitlines())) for path in sorted(Path(folder).glob("trace-*"))]
