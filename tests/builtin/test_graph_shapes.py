"""Which graph a step runs in."""

import numpy as np
import pytest

from tokenmill.executors.builtin.device.shapes import Shapes, gpu_batch_tokens
from tokenmill.executors.builtin.scheduling.step import Step

SMALL_LAYER, LARGE_LAYER = 20_000_000, 200_000_000  # bytes, as in SmolLM2-360M and in Llama 8B in FP8


def step_of(num_tokens, shared=0, decode=0, prefill=0, has_drafts=False, has_branches=False, kept=None):
    ids, tiles = np.zeros(num_tokens), [np.zeros((count, 5)) for count in (shared, decode, prefill, 0, 0)]
    return Step(ids, ids, ids, *tiles, ids[:kept], ids, ids, has_drafts, (ids, ids) if has_branches else ())


@pytest.mark.parametrize("layer_bytes", [SMALL_LAYER, LARGE_LAYER])
@pytest.mark.parametrize("max_batch_tokens", [100, 3000, 8192])
def test_a_step_always_fits_its_graph(layer_bytes, max_batch_tokens):
    shapes, captured, random = Shapes(layer_bytes, max_batch_tokens), set(), np.random.default_rng(0)
    for _ in range(300):
        num_tokens = int(np.ceil(shapes.max_tokens ** random.random()))
        counts = random.integers(num_tokens + 1, size=3) * random.integers(2, size=3)
        step = step_of(num_tokens, *counts, *(random.random(2) < 0.3), kept=1 + random.integers(num_tokens))
        captured.add(shape := shapes.choose(step, captured))
        assert num_tokens <= shape.tokens <= shapes.max_tokens <= max_batch_tokens
        assert len(step.kept) <= shape.kept <= shape.tokens
        assert (np.array(shape.tile_counts[:3]) >= counts).all()
        assert shape.has_drafts >= step.has_drafts
        assert shape.has_branches == bool(step.branches)


def test_a_small_model_borrows_a_graph_until_the_padding_has_cost_a_capture():
    shapes = Shapes(SMALL_LAYER, 8192)
    captured = {shapes.choose(step_of(1000, decode=1000), set())}
    sizes = [shapes.choose(step_of(600, decode=600), captured).tokens for _ in range(50)]
    assert (shapes.max_tokens, sizes[0], sizes[-1]) == (8192, 1024, 640)


def test_a_large_model_captures_at_once_and_only_small_steps():
    shapes = Shapes(LARGE_LAYER, 8192)
    captured = {shapes.choose(step_of(1000, decode=1000), set())}
    assert (shapes.max_tokens, shapes.choose(step_of(600, decode=600), captured).tokens) == (2048, 640)
    assert shapes.choose(step_of(1400, decode=700, prefill=22, kept=701), captured).kept == 768


def test_only_a_model_whose_steps_all_run_in_graphs_gets_larger_ones():
    assert (gpu_batch_tokens(SMALL_LAYER), gpu_batch_tokens(LARGE_LAYER)) == (16384, 8192)
    for layer_bytes in range(2**20, 2**27, 2**20):
        if (num_tokens := gpu_batch_tokens(layer_bytes)) > 8192:
            assert Shapes(layer_bytes, num_tokens).max_tokens == num_tokens
