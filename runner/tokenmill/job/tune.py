"""What `tokenmill tune` searches."""

import math
from typing import Annotated, Any

from pydantic import Field, field_validator

from tokenmill.job.engine import Engine
from tokenmill.job.section import OneOrMore, Section

MAX_GRID_POINTS = 100_000
_BESIDE_THE_ENGINE = ("replicas", "plan", "input.window_mb")


class Tune(Section):
    """The search over engine settings."""

    grid: dict[str, Annotated[OneOrMore[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """The values to try for each setting, as in `engine.max_batch_size: [256, 1024]`. By default, the backend's."""

    @field_validator("grid")
    @classmethod
    def _check_grid(cls, grid: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
        for key in grid:
            if key in Engine.model_fields:
                raise ValueError(f"write {key} in full, as engine.{key}")
            if not key.startswith("engine.") and key not in _BESIDE_THE_ENGINE:
                raise ValueError(f"{key} cannot be tuned: the keys are engine.NAME, {', '.join(_BESIDE_THE_ENGINE)}")
        if math.prod(map(len, grid.values())) > MAX_GRID_POINTS:
            raise ValueError(f"a grid may have {MAX_GRID_POINTS:,} combinations at most")
        return grid
