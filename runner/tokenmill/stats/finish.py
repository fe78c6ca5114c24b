"""The last step of an attempt."""

import json

from tokenmill.stats.compile import Stats, compile_stats
from tokenmill.store.attempt import Attempt


def finish_attempt(attempt: Attempt, failure: str | None = None) -> Stats:
    """Write the stats, the report and, if the parts hold every row, the mark of success."""
    out, staging = attempt.out, attempt.staging()
    stats = compile_stats(out, attempt.manifest, attempt.end(failure))
    staging.write(out.stats, json.dumps(stats, indent=2) + "\n")
    if stats["complete"]:
        staging.write(out.success, "")
    return stats
