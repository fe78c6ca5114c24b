"""The time-outs that depend on each other, in seconds. Of several watchers, the nearest must be the first to act."""

# How much longer than `engine.stall_seconds`, after which a replica restarts its engine, each watcher bears silence.
RANK_MARGIN = 3.0
"""The coordinator watching a replica, and rank 1 watching rank 0. Both commit before they leave."""
BACKUP_MARGIN = 2 * RANK_MARGIN
"""The other ranks watching rank 0, in case rank 1 is frozen too; and the supervisor and the watchdog."""
BATCH_SCRIPT_MARGIN = BACKUP_MARGIN + 4
"""It sees the heartbeat through a shared file system."""
FIRST_BEAT_MARGIN = 20.0
"""For the ranks to start."""
JOIN_MARGIN = 60
"""A rank that waits for the others to join MPI."""

PING_INTERVAL = 1.0

ENGINE_CLOSE = 5.0
"""For an engine to close by itself."""
RANK_STOP = 10.0
"""For a rank to commit what has finished, once it is told to stop."""
SUPERVISED_STOP = RANK_STOP + 5
"""For all of them to, and for rank 0 to write the statistics."""
RANK_EXIT = 20
"""For a rank to leave MPI, once the outcome is known."""
SUPERVISED_EXIT = 12.0
"""After this the supervisor or the batch script, which has the outcome, ends the ranks itself."""
