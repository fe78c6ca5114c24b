"""Drives the builtin executor in this process, and checks it against transformers."""

import functools
import json

import numpy as np
import pyarrow as pa

from support.models import TINY_VOCAB_SIZE
from tokenmill.checkpoint.locate import locate_model
from tokenmill.executors import builtin
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling

# In float32, an answer may leave transformers' only at a token where its two best logits are this close.
ROUNDING_MARGIN = 1e-3


def make_setup(model, sampling=None, streaming=False, **engine):
    """`auto` speculation goes by the clock, so with it the counters would differ from run to run."""
    engine = Engine(**{"model": str(model), "backend": "builtin", "device": "cpu", "speculation": "none", **engine})
    return Setup(engine=engine, sampling=Sampling(**sampling or {}), model=locate_model(engine), streaming=streaming)


def make_requests(prompts, max_tokens, options=None, score_from=None):
    options = options or [None] * len(prompts)
    return pa.RecordBatch.from_pydict(
        {
            "row": range(len(prompts)),
            "input_ids": prompts,
            "max_tokens": [(own or {}).get("max_tokens", max_tokens) for own in options],
            "options": [own and json.dumps(own) for own in options],
            "score_from": score_from or [None] * len(prompts),
        },
        schema=REQUESTS,
    )


def drain(executor, num_rows):
    """The final lines of that many rows, in order."""
    lines = []
    while len({line["row"] for line in lines}) < num_rows:
        lines += [line for line in executor.poll(1).to_pylist() if line["finish_reason"]]
    return sorted(lines, key=lambda line: (line["row"], line["sample"]))


def complete(model, prompts, sampling, options=None, score_from=None, **engine):
    """The completions, and the executor's counters."""
    setup = make_setup(model, sampling, **engine)
    builtin.inspect(setup)
    executor = builtin.load(setup)
    try:
        executor.submit(make_requests(prompts, setup.sampling.max_tokens, options, score_from))
        return drain(executor, len(prompts)), executor.stats().counters
    finally:
        executor.close()


def answers(lines):
    return [line["output_ids"] for line in lines]


def random_prompts(count, longest=70, prefix=0, seed=0, vocab_size=TINY_VOCAB_SIZE):
    random = np.random.default_rng(seed)
    start = random.integers(3, vocab_size, prefix).tolist()
    return [start + random.integers(3, vocab_size, random.integers(1, longest + 1)).tolist() for _ in range(count)]


@functools.lru_cache(2)
def reference_model(model):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def reference_generate(model, prompt, **settings):
    import torch

    ids = torch.tensor([prompt])
    return reference_model(model).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, return_dict_in_generate=True, **settings
    )


def reference_logprobs(model, tokens):
    """[position, vocabulary]"""
    import torch

    with torch.no_grad():
        return reference_model(model)(torch.tensor([tokens])).logits[0].log_softmax(1).numpy()


def assert_greedy_matches(model, prompts, outputs, **settings):
    for prompt, output in zip(prompts, outputs, strict=True):
        if settings.keys() == {"max_new_tokens"} and _is_plainly_greedy(model, prompt, output, **settings):
            continue
        reference = reference_generate(model, prompt, output_scores=True, **settings)
        expected = reference.sequences[0, len(prompt) :].tolist()
        if output != expected:
            fork = next((i for i, pair in enumerate(zip(output, expected, strict=False)) if pair[0] != pair[1]), None)
            assert fork is not None, (output, expected)
            scores = reference.scores[fork][0]
            assert scores.max() - scores[output[fork]] < ROUNDING_MARGIN, (output, expected)


def _is_plainly_greedy(model, prompt, output, max_new_tokens):
    """One forward pass shows it, where `generate` takes one for each token."""
    is_end = np.isin(output, reference_model(model).generation_config.eos_token_id)
    if not output or is_end[:-1].any() or not (is_end[-1] or len(output) == max_new_tokens):
        return False
    best = reference_logprobs(model, prompt + output)[len(prompt) - 1 : -1].argmax(1)
    return best[:max_new_tokens].tolist() == output
