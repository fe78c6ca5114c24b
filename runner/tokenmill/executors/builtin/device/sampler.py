"""From hidden states to tokens and log-probabilities, a bounded number of lines at a time."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.decoding.draws import PromptLines, SampleInputs
from tokenmill.executors.builtin.device.transfer import upload, upload_aside
from tokenmill.executors.builtin.models.network import DraftHeads, Network
from tokenmill.job.sampling import Sampling

_MAX_LOGITS = {"cuda": 2**27, "cpu": 2**23}


class TokenSampler:
    def __init__(self, model: Network, sampling: Sampling, device: torch.device) -> None:
        self.max_lines = max(16, 1 << (_MAX_LOGITS[device.type] // model.vocab_size).bit_length() - 1)
        self._model, self._sampling, self._device = model, sampling, device
        self._wants_logprobs = sampling.logprobs or sampling.top_logprobs > 0 or sampling.uses("beam_width")

    def draw(
        self, hidden: Tensor, draws: SampleInputs, page_table: Tensor, history: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The slots, and the fields of `Drawn`."""
        arrays = {name: value for name, value in vars(draws).items() if isinstance(value, np.ndarray)}
        tensors = {"allowed": upload_aside(arrays.pop("allowed"), self._device)} if "allowed" in arrays else {}
        tensors |= zip(arrays, upload(list(arrays.values()), self._device), strict=True)

        def draw_some(some: slice) -> list[Tensor]:
            given = {name: tensor[some] for name, tensor in tensors.items()}
            logits = self._model.logits(hidden[given["lines"]])
            logprobs = self._logprobs(logits, given["filters"][:, 0]) if self._wants_logprobs else None
            if "is_beam" in given:  # transformers penalises a beam's log-probabilities, not its logits
                logits = torch.where(given["is_beam"][:, None], logits.log_softmax(1, torch.float32), logits)
            if "penalties" in given:
                logits = logits.float()
                kernels.penalize(
                    logits, given["penalties"], given["histories"], page_table, history, given.get("skipped")
                )
            if (banned := given.get("banned")) is not None:
                logits.scatter_add_(1, banned.clamp(min=0), torch.where(banned < 0, 0, -torch.inf).to(logits.dtype))
            if "allowed" in given:
                kernels.rule_out(logits, given["allowed"])

            tokens = kernels.draw(logits, given["filters"], given["keys"])[:, None]
            rank_scores = nothing = logits.new_empty((len(logits), 0), dtype=torch.float32)
            if "is_beam" in given:
                rank_scores, candidates = logits.topk(min(draws.num_candidates, logits.shape[1]))
                tokens = torch.where(given["is_beam"][:, None] & (tokens >= 0), candidates.int(), tokens)
            if logprobs is None:
                return [tokens, rank_scores, nothing, nothing]
            return [tokens, rank_scores, logprobs.gather(1, tokens.clamp(min=0).long()), self._top(logprobs)]

        return tensors["slots"], self._by_parts(draw_some, len(draws.lines))

    def score(self, hidden: Tensor, prompt: PromptLines) -> Tensor:
        """[line, the next token's log-probability, then the top ids, then theirs]"""
        lines, next_tokens, temperatures = upload([prompt.lines, prompt.next_tokens, prompt.temperatures], self._device)

        def score_some(some: slice) -> list[Tensor]:
            logprobs = self._logprobs(self._model.logits(hidden[lines[some]]), temperatures[some])
            return [torch.cat([logprobs.gather(1, next_tokens[some, None].long()), self._top(logprobs)], 1)]

        return self._by_parts(score_some, len(lines))[0]

    def draft(self, heads: DraftHeads, hidden: Tensor, filters: Tensor, keys: Tensor) -> list[Tensor]:
        """From [line, head] keys: [line, guess] tokens, and the probabilities that their heads give them.

        A head's next best guess is what it draws, with the same noise, once the better ones are ruled out.
        """
        shape, spans = (len(keys), len(heads.tree.heads)), list(itertools.pairwise(heads.tree.starts.tolist()))
        tokens, confidences = keys.new_empty(shape, dtype=torch.int32), keys.new_empty(shape, dtype=torch.float32)
        for first, (nth, (start, end)) in itertools.product(range(0, len(keys), self.max_lines), enumerate(spans)):
            some = slice(first, first + self.max_lines)
            logits, own_keys = heads.logits(hidden[some], nth), keys[some, nth].clone()
            probabilities = logits.softmax(1)
            for guess in range(start, end):
                tokens[some, guess] = kernels.draw(logits, filters[some], own_keys)
                guessed = tokens[some, start : guess + 1].clamp(min=0).long()
                if guess + 1 < end:
                    logits.scatter_(1, guessed, -torch.inf)
            confidences[some, start:end] = probabilities.gather(1, guessed)
        return [tokens, confidences]

    def _by_parts(self, compute: Callable[[slice], list[Tensor]], num_lines: int) -> list[Tensor]:
        parts = [compute(slice(first, first + self.max_lines)) for first in range(0, max(num_lines, 1), self.max_lines)]
        return parts[0] if len(parts) == 1 else [torch.cat(tensors) for tensors in zip(*parts, strict=True)]

    def _logprobs(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        if self._sampling.tempered_logprobs:
            logits = logits / temperatures.where(temperatures > 0, 1.0)[:, None]
        return logits.log_softmax(1, torch.float32)

    def _top(self, logprobs: Tensor) -> Tensor:
        values, ids = logprobs.topk(self._sampling.top_logprobs)
        return torch.cat([ids.float(), values], 1)  # float32 holds any id below 2**24 exactly
