"""Jinja for templates that come with a model or a job, and so are not trusted."""

from typing import Any

from tokenmill.checkpoint.metered import MeteredEnvironment


class Sandbox(MeteredEnvironment):
    def __init__(self, **options: Any) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, **options)
