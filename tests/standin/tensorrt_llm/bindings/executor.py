"""`tensorrt_llm.bindings.executor`. Without engines the module stays, and the class `Executor` is gone."""

import itertools
import os
import threading
from collections import deque
from datetime import timedelta

from tensorrt_llm._simulation.engines import load_engine, world_size
from tensorrt_llm._simulation.releases import RELEASE
from tensorrt_llm._simulation.scheduler import forward_in_thread, run_in_thread
from tensorrt_llm._simulation.world import announce, check, mpi, receive, world
from tensorrt_llm.bindings.configs import *  # noqa: F403
from tensorrt_llm.bindings.configs import CommunicationMode, ExecutorConfig, ModelType, Request
from tensorrt_llm.bindings.results import *  # noqa: F403
from tensorrt_llm.bindings.results import IterationStats


class Executor:
    __slots__ = ("_arrival", "_follower", "_ids", "_is_shut", "_post", "_responses", "_stats", "_stopped", "_workers")

    def __init__(self, model_path, model_type, executor_config):
        if not (model_type is ModelType.DECODER_ONLY and isinstance(executor_config, ExecutorConfig)):
            raise TypeError("__init__(): incompatible function arguments")
        self._responses, self._arrival, self._stopped = [], threading.Condition(), threading.Event()
        self._stats = deque(maxlen=executor_config.iter_stats_max_iterations)
        self._ids, self._is_shut, self._follower, self._workers = itertools.count(1), False, None, None
        parallel = executor_config.parallel_config
        if parallel and parallel.communication_mode is CommunicationMode.ORCHESTRATOR:
            self._spawn(os.fspath(model_path), executor_config)
            return
        engine = load_engine(model_path, executor_config, world())
        announce("leader-mode", engine.model.rank)
        if engine.model.rank:
            self._follower = threading.Thread(target=engine.model.follow, daemon=True)
            self._follower.start()
        else:
            self._post = run_in_thread(engine, self._deliver)

    def _spawn(self, folder, config):
        orchestrator, MPI = config.parallel_config.orchestrator_config, mpi()
        check(orchestrator, "OrchestratorConfig must be set when using ORCHESTRATOR communication mode.")
        check(
            MPI.COMM_WORLD.size == 1,
            "When using the orchestrator mode and isOrchestrator is true, expect MPI worldSize to be 1.",
        )
        info = MPI.Info.Create({"bind_to": "none"})
        workers = self._workers = MPI.COMM_SELF.Spawn(
            orchestrator.worker_executable_path, None, world_size(folder), info
        )
        workers.bcast((folder, config), root=MPI.ROOT)
        workers.Barrier()
        self._post = lambda message: workers.send(message, 0)
        forward_in_thread(lambda: receive(workers, 0), self._deliver)

    def _deliver(self, kind, payload):
        with self._arrival:
            if kind == "response":
                self._responses.append(payload)
                self._arrival.notify_all()
            elif kind == "stats":
                self._stats.append(IterationStats(payload))
            else:
                self._stopped.set()

    def _check_usable(self):
        check(not self._is_shut, "Shutdown called")
        check(self._follower is None, "With LEADER communication mode, only leader rank is expected to call this")

    def can_enqueue_requests(self):
        return not self._is_shut and self._follower is None

    def enqueue_request(self, request):
        self._check_usable()
        if not isinstance(request, Request):
            raise TypeError("enqueue_request(): incompatible function arguments")
        self._post(("request", request_id := next(self._ids), request))
        return request_id

    def enqueue_requests(self, requests):
        return [self.enqueue_request(request) for request in requests]

    def await_responses(self, id=None, /, timeout=None):
        """A first argument that is a number is a request's id."""
        self._check_usable()
        if isinstance(id, timedelta):
            id, timeout = None, id
        if not (isinstance(timeout, timedelta | None) and isinstance(id, int | None)):
            raise TypeError("await_responses(): incompatible function arguments")

        def wanted():
            return [response for response in self._responses if id in (None, response.request_id)]

        with self._arrival:
            responses = self._arrival.wait_for(wanted, None if timeout is None else timeout.total_seconds())
            self._responses = [response for response in self._responses if id not in (None, response.request_id)]
        return responses

    def cancel_request(self, id):
        self._check_usable()
        self._post(("cancel", id))

    def get_latest_iteration_stats(self):
        self._check_usable()
        return [self._stats.popleft() for _ in range(len(self._stats))]

    def shutdown(self):
        if self._is_shut:
            return
        self._is_shut = True
        if self._follower:
            return self._follower.join()
        self._post(("shutdown",))
        self._stopped.wait()
        if self._workers:
            self._workers.Disconnect()


if not RELEASE.has_engines:
    del Executor
