"""How many GPUs one coordinator feeds.

    PYTHONPATH=tests mpiexec -n 2 python benchmarks/runner_coordinator.py

Rank 0 is the real coordinator, over real MPI. Rank 1 plays replicas that drop their rows and at once ask for more.
Eight of them, with chunks of a GPU's size, give the rows per second that are read, planned and handed out. 1,024, with
chunks of one row, give the messages per second. The estimate rests on rank 0's CPU time, all threads together.
"""

import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from runner import TOKENS, VOCAB_SIZE, write_input

from support.jobs import write_bare_model, write_job
from tokenmill.cluster.mpi import join_world
from tokenmill.cluster.placement import RankHost
from tokenmill.job.load import load_job
from tokenmill.runtime.coordinator.coordinator import Coordinator
from tokenmill.runtime.display import Display
from tokenmill.runtime.mailbox import MpiMailbox
from tokenmill.runtime.messages import Assignment, Chunk, Interrupted, NoMoreRows, Report, Stop, Stopped
from tokenmill.runtime.options import RunOptions

GPU_ROWS_PER_SECOND = 30_000 / TOKENS  # an 8B model in FP8 on an H100, at 128 tokens in and 128 out
GPU_CHUNK_ROWS = 2048
# A report, a ping and its answer each second, and for each chunk a request, the chunk and a report.
GPU_MESSAGES_PER_SECOND = 3 + 3 * GPU_ROWS_PER_SECOND / GPU_CHUNK_ROWS


def play_replicas(mailbox, chunk_rows):
    num_chunks = Counter()
    while True:
        for _, (replica, message) in mailbox.exchange():
            if isinstance(message, Assignment | Chunk):
                num_chunks[replica] += isinstance(message, Chunk)
                mailbox.send(0, (replica, Report("running", num_chunks[replica], wanted_sequences=chunk_rows)))
            elif isinstance(message, NoMoreRows):
                mailbox.send(0, (replica, Interrupted()))
            elif isinstance(message, Stop):
                mailbox.send(0, (replica, Stopped()))
            elif message is None:
                return


def coordinate(mailbox, folder, num_rows, num_replicas):
    """Seconds of CPU and of wall time from the first assignment to the last chunk, and the messages in them."""
    job = write_job(folder, sampling={"max_tokens": TOKENS})
    write_bare_model(folder / "model", VOCAB_SIZE)
    write_input(folder / "prompts.parquet", num_rows, min(num_rows, 100_000), TOKENS, carried_bytes=0)
    marks = {}

    def send(replica, message):
        if type(message) not in marks:
            marks[type(message)] = time.process_time(), time.perf_counter()
        mailbox.send(1, (replica, message))

    hosts = [RankHost(f"node{number // 8}") for number in range(num_replicas)]
    coordinator = Coordinator(load_job(job), RunOptions(), hosts, None, Display(quiet=True), send)
    thread = threading.Thread(target=coordinator.run)
    thread.start()
    while thread.is_alive():
        for _, message in mailbox.exchange():
            coordinator.event_loop.inbox.put(message)
    mailbox.send(1, (0, None))
    mailbox.exchange()
    cpu_seconds, wall_seconds = (end - start for start, end in zip(marks[Assignment], marks[NoMoreRows], strict=True))
    return cpu_seconds, wall_seconds, 2 * sum(state.num_chunks for state in coordinator.rank_table.ranks)


def main():
    comm = join_world()
    mailbox, cpu_per_gpu = MpiMailbox(comm), 0
    for num_rows, num_replicas, chunk_rows in ((3_000_000, 8, GPU_CHUNK_ROWS), (50_000, 1024, 1)):
        if comm.rank:
            play_replicas(mailbox, chunk_rows)
            continue
        with tempfile.TemporaryDirectory() as folder:
            cpu_seconds, wall_seconds, num_messages = coordinate(mailbox, Path(folder), num_rows, num_replicas)
        count, unit, need = (
            (num_rows, "rows", GPU_ROWS_PER_SECOND)
            if chunk_rows > 1
            else (num_messages, "messages", GPU_MESSAGES_PER_SECOND)
        )
        cpu_per_gpu += need * cpu_seconds / count
        print(f"{count / cpu_seconds:,.0f} {unit} per CPU second, {count / wall_seconds:,.0f} per second", flush=True)
    if comm.rank == 0:
        print(f"one core feeds {1 / cpu_per_gpu:,.0f} GPUs; load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
