"""The engine's main loop."""

import time
from collections.abc import Callable
from typing import cast

import pyarrow as pa
import torch

from tokenmill.executors.batches import completion_schema, pack_completions, unpack_requests
from tokenmill.executors.builtin.decoding.decoder import Decoder
from tokenmill.executors.builtin.decoding.draws import Drawn
from tokenmill.executors.builtin.device.mirror import Mirror, follow
from tokenmill.executors.builtin.device.worker import Worker
from tokenmill.executors.builtin.scheduling.pages import PagePool
from tokenmill.executors.builtin.scheduling.scheduler import Policy, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Readout, build_step
from tokenmill.executors.builtin.startup import start_engine
from tokenmill.executors.protocol import ExecutorStats, Setup


class BuiltinExecutor:
    """Steps run inside `poll`. One is always left in flight, so the GPU works while the caller does."""

    @torch.no_grad()
    def __init__(self, setup: Setup) -> None:
        loaded, engine = start_engine(setup), setup.engine
        self.limits, self.is_leader = loaded.limits, loaded.shard.rank == 0
        self._setup, self._loaded, self._schema = setup, loaded, completion_schema(setup.sampling)
        self._workers = loaded.worker if loaded.shard.size == 1 else cast(Worker, Mirror(loaded.worker, loaded.shard))
        self._slots = Slots(self.limits.max_batch_size, loaded.pages_per_slot, PagePool(loaded.num_pages))
        policy = Policy(
            loaded.max_batch_tokens,
            prefix_reuse=engine.prefix_reuse is not False,
            chunked_prefill=engine.chunked_prefill is not False,
            optimistic=engine.scheduler_policy != "guaranteed_no_evict",
        )
        self._scheduler = Scheduler(self._slots, policy)
        self._decoder = Decoder(setup, self._scheduler, self.limits.vocab_size)
        self._in_flight: list[Callable[[], None]] = []  # each waits for a result of the last step, and records it
        self._num_steps = 0
        self._is_closed = False

    def submit(self, requests: pa.RecordBatch) -> None:
        for request in unpack_requests(requests, self._setup.sampling):
            self._decoder.add(request)

    @torch.no_grad()
    def poll(self, timeout_seconds: float) -> pa.RecordBatch:
        deadline, decoder = time.monotonic() + timeout_seconds, self._decoder
        if not decoder.rows and not decoder.lines:
            time.sleep(timeout_seconds)
        while decoder.rows:
            self._step()
            if self._setup.sampling.uses("timeout_seconds"):
                decoder.expire()
            if decoder.lines or time.monotonic() >= deadline:
                break
        lines, decoder.lines = decoder.lines, []
        return pack_completions(lines, self._schema)

    def cancel(self, rows: list[int]) -> None:
        self._decoder.cancel(set(rows))

    def stats(self) -> ExecutorStats:
        pool, graphs = self._slots.pool, self._loaded.worker.graphs
        return ExecutorStats(
            steps=self._num_steps,
            generated_tokens=self._decoder.num_generated,
            running_sequences=len(self._slots.sequences),
            waiting_sequences=self._scheduler.num_waiting,
            counters={"preemptions": 0, **self._scheduler.counters, "graph_steps": graphs.num_replays if graphs else 0},
            gauges={"kv_used_fraction": 1 - pool.num_free / pool.capacity},
        )

    @torch.no_grad()
    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self.is_leader:
            self._workers.close()
        else:
            follow(self._loaded.worker, self._loaded.shard)
        self._loaded.shard.leave()  # only now, as graphs must not outlive NCCL
        torch.cuda.empty_cache()

    def _step(self) -> None:
        """Launch a forward pass, and while it runs record the last one's tokens, which its draws may depend on."""
        decoding, prefills = self._scheduler.schedule()
        readout = None
        if len(decoding) or prefills:
            step, readout = build_step(self._slots, decoding, prefills, self._loaded.worker.tile_sizes)
            self._workers.forward(step)
            self._copy_pages()  # for cohorts that have just finished their prefill
            self._num_steps += 1
            self._scheduler.counters["shared_prefix_tiles"] += len(step.shared_tiles)
        for record in self._in_flight:
            record()
        self._copy_pages()  # for beams that have just forked
        self._in_flight = self._read_out(readout) if readout else []

    def _copy_pages(self) -> None:
        if copies := self._slots.take_page_copies():
            self._workers.copy_pages(copies)

    def _read_out(self, readout: Readout) -> list[Callable[[], None]]:
        decoder, recorders = self._decoder, []
        if readout.scored:
            scores = self._workers.score(decoder.plan_prompt_lines(readout.scored))
            recorders.append(lambda: decoder.record_prompt_scores(readout.scored, *scores.wait()))
        draws, tickets = decoder.plan_draws(readout)
        if len(tickets):
            drawn = self._workers.draw(draws)
            recorders.append(lambda: decoder.record_draws(draws.slots, tickets, Drawn(*drawn.wait())))
        return recorders
