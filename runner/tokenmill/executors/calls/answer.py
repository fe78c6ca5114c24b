"""One answer, as it grows from replies."""

from typing import Any

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.executors.batches import Request
from tokenmill.executors.stops import find_stop

_PER_TOKEN_COLUMNS = ("output_ids", "logprobs", "top_ids", "top_logprobs")


class Answer:
    """A completion line in the making.

    Stop strings and sequences are watched for here. TensorRT-LLM knows no strings, and would let a sequence begin in
    the prompt.
    """

    def __init__(self, request: Request, sample: int) -> None:
        self.request = request
        self.line: dict[str, Any] = {"row": request.row, "sample": sample, "output_ids": []}
        self._opening_seconds = 0.0

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.line["output_ids"]
        return ids

    def extend(self, delta: dict[str, Any]) -> None:
        for column, value in delta.items():
            if isinstance(value, list):
                self.line.setdefault(column, []).extend(value)
            elif column == "latency_seconds":
                self.line[column] = self._opening_seconds + value
            else:
                self.line.setdefault(column, value)

    def end_opening(self) -> tuple[int, ...]:
        """The tokens so far, for a second call to continue."""
        self._opening_seconds = self.line.get("latency_seconds", 0.0)
        return tuple(self.ids)

    def cut(self, length: int) -> None:
        for column in self.line.keys() & _PER_TOKEN_COLUMNS:
            del self.line[column][length:]

    def reaches_stop(self, num_seen: int, model: ModelFiles) -> bool:
        """Whether a stop ends in the tokens after the first `num_seen`."""
        if (length := find_stop(self.ids, num_seen, self.request.sampling, model)) is not None:
            self.cut(length)
        return length is not None

    def settle(self, ending_ids: tuple[int, ...]) -> str:
        """Cut an answer that the engine finished at its end, and say why it ended.

        TensorRT-LLM's reasons do not follow the ranking of beams, and may be the length for a last stop id.
        """
        self.cut(self.request.max_tokens)  # a row that is only scored had to ask for one token
        end = next((index for index, token in enumerate(self.ids) if token in ending_ids), None)
        if end is not None:
            self.cut(end + 1)
        elif len(self.ids) == self.request.max_tokens:
            return "length"
        elif self.request.sampling.keep_stop:
            self.ids.extend(ending_ids[:1])  # the end id, which was dropped
        return "stop"
