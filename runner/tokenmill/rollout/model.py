"""The model, as a rollout sees it."""

from collections.abc import Callable, Container, Coroutine, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from tokenmill.rollout.records import as_plain
from tokenmill.store.results import Result

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""
PendingResults = Coroutine[Any, Any, list[Result]]


class CallFailed(Exception):
    """A call that in a plain job would be an error row. Unless the rollout catches it, its own row becomes that."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        """The `error_code`, such as `prompt_too_long`."""


class Model:
    """A rollout's second argument. A call takes its arguments as they are when it is made, not when it is awaited."""

    def __init__(self, call: Callable[[dict[str, str]], PendingResults], options: Container[str]) -> None:
        self._call, self._options = call, options

    def generate(self, prompt: Prompt, **options: Any) -> PendingResults:
        """The `Result` of each sample.

        `options` are sampling options, `tools`, and variables of the chat template. One that is left out, or is None,
        stays as the job has it.
        """
        return self._ask(options, prompt=prompt)

    def score(self, prompt: Prompt, answer: str | Sequence[int] | Sequence[str], **options: Any) -> PendingResults:
        """A `Result` for the answer, or for each of a list of answers, with its log-probabilities after the prompt."""
        if "answer" not in self._options:
            raise TypeError("the engine was not loaded to score: annotate this parameter as tokenmill.Model")
        if answer is None:
            raise TypeError("the answer to score is None")
        return self._ask(options, prompt=prompt, answer=answer)

    def _ask(self, options: dict[str, Any], **texts: Any) -> PendingResults:
        for name, value in options.items():
            if value is not None and name not in self._options:
                raise TypeError(
                    f"the engine was not loaded for the option {name}. If it is a sampling option or a variable of the "
                    f"chat template, the rollout's source must name it, as in {name}=options.get({name!r})"
                )
        given = {name: value for name, value in (options | texts).items() if value is not None}
        return self._call({name: to_json(value, fallback=as_plain).decode() for name, value in given.items()})
