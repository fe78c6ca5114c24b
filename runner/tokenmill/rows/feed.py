"""Reads and plans a job's rows for a coordinator that fetches one item ahead of the one it hands out."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.inputs.arrays import Ints, split_by_size, take_rows
from tokenmill.inputs.dataset import Dataset
from tokenmill.inputs.formats import Wanted
from tokenmill.job.spec import Job
from tokenmill.rows.plan import Plan, plan

_TAIL_SHARE = 0.25
_COPIED_AT_ONCE_BYTES = 2**23


def planned_windows(dataset: Dataset, job: Job, wanted: Wanted, num_wanted: int) -> Iterator[tuple[pa.Table, Plan]]:
    """Tables, each with a plan for some of its rows. One after another, the plans hold every wanted row once.

    The end of each window but the last comes as a copy of its own. The window is then freed while there are still rows
    to hand out, so the next is read beside a quarter of a window and not beside a whole one.
    """
    for window in dataset.windows(wanted):
        whole, num_wanted = plan(window, dataset.layout, job), num_wanted - len(window)
        cut = int(np.searchsorted(np.cumsum(whole.nbytes), (1 - _TAIL_SHARE) * whole.nbytes.sum())) + 1
        if num_wanted <= 0 or cut >= len(window):
            yield window, whole
        else:
            yield window, _part(whole, slice(cut), whole.order[:cut])
            spans = split_by_size(whole.nbytes[cut:], _COPIED_AT_ONCE_BYTES)
            window = pa.concat_tables([take_rows(window, whole.order[cut:][start:stop]) for start, stop in spans])
            yield window, _part(whole, slice(cut, None), np.arange(len(window)))
        del window, whole


def _part(whole: Plan, span: slice, order: Ints) -> Plan:
    return Plan(order, whole.cost[span], whole.num_samples[span], whole.nbytes[span], whole.shares_prefix[span])
