"""Whatever else the engine is doing, a row gets the answer that it gets alone."""

import numpy as np
import pytest

from support.builtin import drain, make_requests, make_setup, random_prompts
from tokenmill.executors import builtin
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS

KINDS = [
    {},
    {"temperature": 1.0, "n": 5},
    {"temperature": 0.8, "n": 2, "repetition_penalty": 1.5, "stop_ids": list(range(3, 30))},
    {"beam_width": 3, "n": 2},
]
VARYING = {option: option for kind in KINDS for option in kind}
LENGTHS = [1, 2, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 2 * PAGE_TOKENS, 3 * PAGE_TOKENS + 5]


@pytest.mark.parametrize(("seed", "prompt_logprobs"), [(0, False), (1, True)])
def test_preemption_cancellation_and_neighbours_change_no_answer(tiny_model, seed, prompt_logprobs):
    random, num_rows = np.random.default_rng(seed), 40
    stems = random_prompts(2, prefix=max(LENGTHS))
    prompts = [stems[random.integers(2)][: random.choice(LENGTHS)] for _ in range(num_rows)]
    budgets = random.choice([0 if prompt_logprobs else 1, 1, 2, 17, 40], num_rows).tolist()
    options = [{**KINDS[row % len(KINDS)], "max_tokens": budget} for row, budget in enumerate(budgets)]
    requests = make_requests(prompts, None, options)
    sampling = {"logprobs": True, "prompt_logprobs": prompt_logprobs, "columns": VARYING}

    roomy, expected = builtin.load(make_setup(tiny_model, sampling, prefix_reuse=False)), []
    for row in range(num_rows):
        roomy.submit(requests.slice(row, 1))
        expected += drain(roomy, 1)

    crowded = builtin.load(make_setup(tiny_model, sampling, kv_tokens=208, max_batch_size=7, max_batch_tokens=19))
    crowded.submit(requests)
    lines, pending = [], set(range(num_rows))
    while pending:
        lines += crowded.poll(0).to_pylist()
        pending -= {line["row"] for line in lines}
        if pending and random.random() < 0.03:  # the oldest rows are those that run; this one comes back last
            crowded.cancel([row := int(random.choice(sorted(pending)[:3]))])
            crowded.submit(requests.slice(row, 1))

    stats = crowded.stats()
    assert stats.counters["preemptions"] and not stats.gauges["kv_used_fraction"]
    for line, alone in zip(sorted(lines, key=lambda line: (line["row"], line["sample"])), expected, strict=True):
        for name in ("row", "sample", "output_ids", "finish_reason"):
            assert line[name] == alone[name]
        assert line["error"] is None
        assert line["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-3)
        if prompt_logprobs:
            assert line["prompt_logprobs"][1:] == pytest.approx(alone["prompt_logprobs"][1:], abs=1e-3)
