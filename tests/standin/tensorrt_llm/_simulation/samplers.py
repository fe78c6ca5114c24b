"""Upstream's three ways from logits to a token. Each returns it with the log-probabilities that it would report."""

import numpy as np

from tensorrt_llm._simulation.llama import log_softmax
from tensorrt_llm._simulation.releases import RELEASE

TOP_K_MAX = 1024
SHARED_GENERATOR = np.random.default_rng(42)


def cpp_decoder(logits, sequence, normalize_log_probs=False):
    config = sequence.request.sampling_config
    temperature, top_k, top_p = config.temperature, config.top_k, config.top_p
    if temperature == 0:
        temperature, top_k, top_p = 1, top_k and 1, top_p and 1
    top_k, top_p = min(top_k or 0, TOP_K_MAX), top_p or 0
    if not top_k and not top_p:
        top_k = 1
    if config.repetition_penalty or config.presence_penalty or config.frequency_penalty:
        raise NotImplementedError("upstream would count tokens by place in the batch, and so mix those of requests")
    logits = _ban(logits / (temperature or 1), sequence, 1 if config.min_tokens is None else config.min_tokens)
    logprobs = log_softmax(_apply_min_p(logits, config.min_p))
    order = np.argsort(-logprobs, kind="stable")[: top_k or None]
    mass = np.cumsum(np.exp(logprobs[order]))
    token = order[np.searchsorted(mass, sequence.generator.random() * (top_p or 1) * mass[-1])]
    return int(token), logprobs - np.log(mass[-1]) if normalize_log_probs else logprobs


def early_torch_sampler(logits, sequence):
    """It takes penalties, bad words, min_p and the seed, and ignores them."""
    return _draw(logits, sequence.request.sampling_config, SHARED_GENERATOR, min_p=None)[0], log_softmax(logits)


def torch_sampler(logits, sequence):
    """Its raw log-probabilities come before the temperature and filters, but after constraints, bans and penalties."""
    config = sequence.request.sampling_config
    min_tokens = config.min_tokens + 1 if config.min_tokens else 0  # its count of tokens lags a step behind the GPU
    logits = _ban(_penalise(logits.copy(), sequence), sequence, min_tokens)
    generator = (sequence if RELEASE.has_row_seeds else sequence.first_in_batch).generator
    token, processed = _draw(logits, config, generator, config.min_p)
    return token, processed if sequence.request.py_logprobs_mode == "processed" else log_softmax(logits)


def _ban(logits, sequence, min_tokens):
    """`min_tokens` holds back the end id alone, and no stop word."""
    if len(sequence.ids) < min_tokens and sequence.end_id >= 0:
        logits[sequence.end_id] = -np.inf
    logits[[token for (token,) in sequence.request.bad_words or ()]] = -np.inf
    return logits


def _draw(logits, config, generator, min_p):
    """The token, and the log-probabilities that it was drawn with."""
    unset = config.temperature is None and config.top_k is None and config.top_p is None and not min_p
    if unset or config.temperature == 0 or config.top_k == 1:
        return int(logits.argmax()), np.where(logits == logits.max(), 0, -np.inf)
    logits = _apply_min_p(logits / (config.temperature or 1), min_p)
    order = np.argsort(-logits, kind="stable")[: config.top_k or None]
    mass = np.cumsum(np.exp(log_softmax(logits[order])))
    mass = mass[: np.searchsorted(mass, config.top_p or 1) + 1]
    kept = np.where(np.isin(np.arange(len(logits)), order[: len(mass)]), logits, -np.inf)
    return int(order[np.searchsorted(mass, generator.random() * mass[-1])]), log_softmax(kept)


def _apply_min_p(logits, min_p):
    return np.where(np.exp(logits - logits.max()) < (min_p or 0), -np.inf, logits)


def _penalise(logits, sequence):
    config, prompt = sequence.request.sampling_config, sequence.request.input_token_ids
    if penalty := config.repetition_penalty:
        seen = np.unique(prompt + sequence.ids)
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    counted = np.array(prompt[config.prompt_ignore_length or 0 :] + sequence.ids, int)
    counts = np.bincount(counted, minlength=len(logits))
    return logits - (counts > 0) * (config.presence_penalty or 0) - counts * (config.frequency_penalty or 0)
