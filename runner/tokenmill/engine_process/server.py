"""The engine's process: builds the executor and drives it for the rank at the other end of a socket.

python -m tokenmill.engine_process.server SOCKET
"""

import gc
import logging
import os
import sys
import time
import traceback

from tokenmill.engine_process.answer_scorer import AnswerScorer
from tokenmill.engine_process.channel import (
    MESSAGE,
    SETUP_VARIABLE,
    Broken,
    Cancel,
    Channel,
    Closed,
    EngineLoaded,
    EngineMessage,
    Frame,
    Poll,
    connect,
    decode_setup,
)
from tokenmill.engine_process.completion_checker import CompletionChecker
from tokenmill.engine_process.inbox import Inbox
from tokenmill.engine_process.startup import begin_child_process
from tokenmill.errors import InvalidJob, TokenmillError
from tokenmill.executors.backends import get_backend
from tokenmill.executors.protocol import Executor, leads
from tokenmill.job.sampling import Sampling

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 1.0  # an idle executor is still polled, so that it keeps its workers alive and notices dead ones


def serve(executor: Executor, channel: Channel[EngineMessage], inbox: Inbox[Frame], sampling: Sampling) -> None:
    """Until the rank hangs up. While rows are in flight nothing here waits, as a poll may be what feeds the GPU."""
    checker, scorer = CompletionChecker(sampling), AnswerScorer()
    in_flight = checker.in_flight
    num_applied, sent_at = 0, 0.0
    while True:
        for message, requests in inbox.take_all(0 if in_flight else _IDLE_SECONDS):
            if isinstance(message, Closed):
                return
            if isinstance(message, Cancel):
                rows = scorer.cancel(message.rows)
                executor.cancel(rows)
                in_flight.difference_update(rows)
            elif requests is not None:
                requests = scorer.split(requests)
                executor.submit(requests)
                in_flight.update(requests["row"].to_numpy().tolist())
            num_applied += 1
        completions = executor.poll(_POLL_SECONDS if in_flight else 0)
        checker.check(completions)
        completions = scorer.join(completions)
        if len(completions) or not in_flight or time.monotonic() - sent_at >= _POLL_SECONDS:
            channel.send(Poll(stats=executor.stats(), num_applied=num_applied), completions or None)
            sent_at = time.monotonic()


def main(socket_path: str) -> None:
    begin_child_process()
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    inbox: Inbox[Frame] = Inbox()
    channel = None
    try:
        setup = decode_setup(os.environ[SETUP_VARIABLE])
        executor = get_backend(setup.engine.backend).load(setup)
        gc.freeze()  # a full collection would walk all of torch's objects, while the GPU waits
        if leads(executor):
            channel = connect(socket_path, inbox.put, MESSAGE)
            channel.send(EngineLoaded(limits=executor.limits))
            serve(executor, channel, inbox, setup.sampling)
        executor.close()
    except BaseException as error:
        try:
            traceback.print_exc()
            cause = str(error) if isinstance(error, TokenmillError) else f"{type(error).__name__}: {error}"
            channel = channel or connect(socket_path, inbox.put, MESSAGE)
            channel.send(Broken(cause=cause, job_is_at_fault=isinstance(error, InvalidJob)))
            channel.close(flush_seconds=5)
        finally:
            os._exit(1)  # an orderly exit would wait in MPI_Finalize for processes that wait for this one


if __name__ == "__main__":
    main(sys.argv[1])
