"""One answer, as it grows from replies."""

from typing import Any

from tokenizers import Tokenizer

from tokenmill.executors.batches import Request
from tokenmill.executors.relay.decoding import NO_END_ID, end_and_stop_ids, ending_ids

_PER_TOKEN_COLUMNS = ("output_ids", "logprobs", "top_ids", "top_logprobs")


class Answer:
    """A completion line in the making.

    Stop strings and sequences are watched for here. TensorRT-LLM knows no strings, and would let a sequence begin in
    the prompt.
    """

    def __init__(self, request: Request, sample: int) -> None:
        self.request = request
        self.line: dict[str, Any] = {"row": request.row, "sample": sample, "output_ids": []}

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.line["output_ids"]
        return ids

    def extend(self, news: dict[str, Any]) -> None:
        for column, value in news.items():
            if isinstance(value, list):
                self.line.setdefault(column, []).extend(value)
            else:
                self.line[column] = value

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

    def settle_beam(self, eos_ids: tuple[int, ...]) -> str:
        """Cut a beam at its end and say why it ended: TensorRT-LLM ranks the beams, but not their reasons with them."""
        ends = set(ending_ids(self.request.sampling, eos_ids))
        end = next((index + 1 for index, token in enumerate(self.ids) if token in ends), None)
        if end is not None:
            self.cut(end)
        return "length" if end is None and len(self.ids) == self.request.max_tokens else "stop"

    def restore_end_id(self, eos_ids: tuple[int, ...]) -> None:
        """For an answer that TensorRT-LLM stopped, and whose end the job keeps."""
        end_id, stop_ids = end_and_stop_ids(self.request.sampling, eos_ids)
        if end_id != NO_END_ID and not (self.ids and self.ids[-1] in (end_id, *stop_ids)):
            self.ids.append(end_id)
