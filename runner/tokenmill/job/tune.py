"""What `tokenmill tune` searches."""

from typing import Any

from pydantic import Field

from tokenmill.job.section import Section


class Tune(Section):
    """The search over engine settings."""

    grid: dict[str, list[Any]] = Field(default_factory=dict)
    """The values to try for each setting, such as `engine.max_batch_size: [256, 1024]`."""
