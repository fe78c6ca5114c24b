"""One answer, as it grows from replies."""

from typing import Any

from tokenizers import Tokenizer

from tokenmill.executors.batches import Request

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

    def reaches_stop(self, num_seen: int, tokenizer: Tokenizer | None) -> bool:
        """Whether a stop ends in the tokens after the first `num_seen`."""
        sampling, ids = self.request.sampling, self.ids
        for end in range(num_seen + 1, len(ids) + 1) if sampling.stop_sequences else ():
            if any(tuple(ids[max(end - len(stop), 0) : end]) == stop for stop in sampling.stop_sequences):
                self.cut(end)
                return True
        if not sampling.stop:
            return False
        assert tokenizer is not None
        # A token is at least a byte. The tail may begin inside a character, so only the whole text has the last word.
        tail = ids[max(num_seen - max(len(stop.encode()) for stop in sampling.stop), 0) :]
        texts = (tokenizer.decode(part, skip_special_tokens=False) for part in (tail, ids))
        return all(any(stop in text for stop in sampling.stop) for text in texts)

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
