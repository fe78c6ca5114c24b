"""The engine's main loop."""

import time
from collections.abc import Callable

import pyarrow as pa
import torch

from tokenmill.executors.batches import completion_schema, pack_completions, unpack_requests
from tokenmill.executors.builtin.decoding.draws import Drawn
from tokenmill.executors.builtin.decoding.tracker import RequestTracker
from tokenmill.executors.builtin.device.broadcast import BroadcastWorker, follow
from tokenmill.executors.builtin.device.transfer import staging
from tokenmill.executors.builtin.models.drafting import draft_source
from tokenmill.executors.builtin.scheduling.pages import PagePool
from tokenmill.executors.builtin.scheduling.scheduler import Policy, Scheduler
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.executors.builtin.scheduling.step import Readout, build_step
from tokenmill.executors.builtin.speculation.heads import HeadDrafter
from tokenmill.executors.builtin.speculation.ngrams import NgramDrafter
from tokenmill.executors.builtin.speculation.payoff import Payoff
from tokenmill.executors.builtin.speculation.speculator import Speculator
from tokenmill.executors.builtin.startup import start_engine
from tokenmill.executors.protocol import ExecutorStats, Setup


class BuiltinExecutor:
    """Steps run inside `poll`. One is always left in flight, so the GPU works while the caller does."""

    @torch.no_grad()
    def __init__(self, setup: Setup) -> None:
        loaded, engine = start_engine(setup), setup.engine
        self.limits, self.is_leader = loaded.limits, loaded.shard.rank == 0
        self._setup, self._loaded, self._schema = setup, loaded, completion_schema(setup.sampling)
        self._workers = loaded.worker if loaded.shard.size == 1 else BroadcastWorker(loaded.worker, loaded.shard)
        self._slots = Slots(self.limits.max_batch_size, loaded.worker.layout, PagePool(loaded.num_pages))
        policy = Policy(
            loaded.max_batch_tokens,
            prefix_reuse=engine.prefix_reuse is not False,
            chunked_prefill=engine.chunked_prefill is not False,
            optimistic=engine.scheduler_policy != "guaranteed_no_evict",
            free_tokens=loaded.free_tokens,
        )
        self._scheduler = Scheduler(self._slots, policy)
        self._tracker = RequestTracker(
            setup, self._scheduler, self.limits.vocab_size, lambda count: staging(count, loaded.shard.device).numpy()
        )
        self._speculator, self._head_drafter = None, None
        if self.is_leader and draft_source(engine) != "none":
            self._head_drafter = HeadDrafter(self._slots, heads.tree) if (heads := loaded.worker.heads) else None
            drafter = self._head_drafter or NgramDrafter(self._slots, self.limits.vocab_size)
            payoff = Payoff(loaded.step_cost) if engine.speculation == "auto" else None
            takes_all = engine.medusa_choices is not None  # the job has said which drafts it wants
            self._speculator = Speculator(self._slots, drafter, payoff, loaded.free_tokens, takes_all)
        self._in_flight: list[Callable[[], None]] = []  # each waits for a result of the last step, and records it
        self._num_steps = 0
        self._is_closed = False

    def submit(self, requests: pa.RecordBatch) -> None:
        for request in unpack_requests(requests, self._setup.sampling):
            self._tracker.add(request)

    @torch.no_grad()
    def poll(self, timeout_seconds: float) -> pa.RecordBatch:
        deadline, tracker = time.monotonic() + timeout_seconds, self._tracker
        if not tracker.rows and not tracker.lines:
            time.sleep(timeout_seconds)
        while tracker.rows:
            self._step()
            if self._setup.sampling.uses("timeout_seconds"):
                tracker.expire()
            if tracker.lines or time.monotonic() >= deadline:
                break
        lines, tracker.lines = tracker.lines, []
        return pack_completions(lines, self._schema)

    def cancel(self, rows: list[int]) -> None:
        self._tracker.cancel(set(rows))

    def stats(self) -> ExecutorStats:
        pool = self._slots.pool
        return ExecutorStats(
            steps=self._num_steps,
            generated_tokens=self._tracker.num_generated,
            running_sequences=len(self._slots.sequences),
            waiting_sequences=self._scheduler.num_waiting,
            counters={"preemptions": 0, **self._scheduler.counters, **self._loaded.worker.counters()},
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
        speculator = self._speculator
        drafting = speculator.drafting() if speculator else None
        if drafting and not drafting.by_halves:
            self._record()
        decoding, prefills = self._scheduler.schedule(drafting)
        if restores := self._scheduler.take_restores():
            self._workers.copy_pages(restores)
        if not len(decoding) and not prefills:
            self._record()
            return
        step, readout = build_step(self._slots, decoding, prefills, self._loaded.worker.tile_sizes)
        self._workers.forward(step)
        copies = self._copy_pages()  # for snapshots, and for cohorts that have just finished their prefill
        self._num_steps += 1
        self._scheduler.counters["shared_prefix_tiles"] += len(step.shared_tiles)
        self._record()
        drawing = self._read_out(readout)
        if speculator and (drafter := self._head_drafter) and speculator.wants_drafts:
            guesses = self._workers.draft(drafter.plan(step, prefills, drawing))
            self._in_flight.append(lambda: drafter.record(drawing, *guesses.wait()))
            if copies and self._setup.engine.speculation == "mtp":  # its layer has only now written to those pages
                self._workers.copy_pages(copies)
        if speculator:
            is_drafting, num_waiting = drafting is not None, self._scheduler.num_waiting
            self._in_flight.append(lambda: speculator.record_step(step, readout, is_drafting, num_waiting))

    def _record(self) -> None:
        recorders, self._in_flight = self._in_flight, []
        for record in recorders:
            record()
        if (moves := self._slots.take_moves()) is not None:
            self._workers.move_tokens(moves)
        self._copy_pages()  # for beams that have just forked

    def _copy_pages(self) -> list[tuple[int, int]]:
        if copies := self._slots.take_page_copies():
            self._workers.copy_pages(copies)
        return copies

    def _read_out(self, readout: Readout) -> Readout:
        """Returns the part of it that draws."""
        tracker, recorders = self._tracker, self._in_flight
        if readout.scored:
            scores = self._workers.score(tracker.plan_prompt_lines(readout.scored))
            recorders.append(lambda: tracker.record_prompt_scores(readout.scored, *scores.wait()))
        draws, drawing = tracker.plan_draws(readout)
        if len(drawing.lines):
            drawn = self._workers.draw(draws)
            recorders.append(lambda: tracker.record_draws(drawing, Drawn(*drawn.wait())))
        return drawing
