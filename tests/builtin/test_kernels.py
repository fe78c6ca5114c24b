"""Each Triton kernel against its torch counterpart: on the GPU where there is one, else in Triton's interpreter."""

import dataclasses

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tokenmill.executors.builtin.kernels import fused, plain
from tokenmill.executors.builtin.kernels.operands import FP8, Batch, HeadNorms, LayerCache, Scoring, to_fp8
from tokenmill.executors.builtin.scheduling.pages import PAGE_TOKENS
from tokenmill.executors.builtin.scheduling.tiles import cut_runs, decoding_tiles, make_tiles

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2, FP8: 5e-2}


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    torch.manual_seed(0)
    return torch.device("cpu" if request.param == "interpreter" else "cuda")


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16  # the interpreter cannot compute in bfloat16


def assert_close(actual, expected, dtype=None):
    assert actual.dtype == expected.dtype
    tolerance = TOLERANCE[dtype or actual.dtype]
    if actual.dtype == FP8 and actual.is_cpu:
        tolerance *= 4  # the interpreter drops the carry when it rounds to FP8
    actual, expected = actual.float().cpu().flatten(1), expected.float().cpu().flatten(1)
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def on_cpu(operand):
    tensors = {name: value.cpu().clone() for name, value in vars(operand).items() if isinstance(value, torch.Tensor)}
    return dataclasses.replace(operand, **tensors)


def random_cache(num_pages, num_kv_heads, dim, dtype, device):
    keys, values = torch.randn(2, num_pages, num_kv_heads, PAGE_TOKENS, dim, device=device)
    if dtype == FP8:
        return LayerCache(to_fp8(keys, 0.1), to_fp8(values, 0.2), 0.1, 0.2)
    return LayerCache(keys.to(dtype), values.to(dtype))


@pytest.mark.parametrize("fp8", [False, True])
def test_add_norm(device, dtype, fp8):
    residual, update = torch.randn(2, 5, 576, device=device, dtype=dtype)
    weight = torch.randn(576, device=device, dtype=dtype)
    extras = (torch.rand(5, 1, device=device), 0.2) if fp8 else ()
    expected_residual = residual.clone()
    expected = plain.add_norm(expected_residual, update, weight, 1e-5, *extras)
    assert_close(fused.add_norm(residual, update, weight, 1e-5, *extras), expected)
    assert_close(residual, expected_residual)


def test_add_norm_scaled_by_token(device, dtype):
    residual, update, weight = torch.randn(3, 5, 576, device=device, dtype=dtype)
    peaks, expected_peaks = torch.empty(2, 8, 1, device=device)[:, :5]
    expected = plain.add_norm(residual.clone(), update, weight[0], 1e-5, None, 1 / 448, expected_peaks)
    assert_close(fused.add_norm(residual, update, weight[0], 1e-5, None, 1 / 448, peaks), expected)
    assert_close(peaks, expected_peaks, dtype)


@pytest.mark.parametrize("fp8", [False, True])
def test_gate(device, dtype, fp8):
    gate_up = torch.randn(5, 2 * 3000, device=device, dtype=dtype)
    operands = (gate_up, fp8, 1 + torch.rand(5, 1, device=device) if fp8 else None)
    (gated, peaks), (expected, expected_peaks) = fused.gate(*operands), plain.gate(*operands)
    assert_close(gated, expected)
    if fp8:
        assert_close(peaks, expected_peaks, dtype)


@pytest.mark.parametrize("case", ["rotated", "normed", "unrotated", "fp8"])
def test_rotate_and_cache(device, dtype, case):
    cache = random_cache(4, 3, 80, FP8 if case == "fp8" else dtype, device)
    qkv = torch.randn(6, 9 + 2 * 3, 80, device=device, dtype=dtype)
    positions, locations = torch.tensor([[0, 9, 3, 63, 40, 7], [5, 17, 63, 18, 40, 1]], device=device).int()
    batch = Batch(positions, positions, locations, *[positions] * 4)
    rotations = None if case == "unrotated" else torch.randn(64, 80, device=device)
    norms = HeadNorms(*torch.randn(2, 80, device=device, dtype=dtype), 1e-6) if case == "normed" else None
    expected_cache = on_cpu(cache)
    expected = plain.rotate_and_cache(
        qkv.cpu().clone(),
        on_cpu(batch),
        expected_cache,
        None if rotations is None else rotations.cpu(),
        norms and on_cpu(norms),
    )
    assert_close(fused.rotate_and_cache(qkv, batch, cache, rotations, norms), expected)
    assert_close(cache.keys, expected_cache.keys)
    assert_close(cache.values, expected_cache.values)


def mixed_batch(kernels, cache, group, num_decoding, device):
    """Sequences that decode, all but three of them behind one prefix of 9 pages, then two prefills."""
    random = np.random.default_rng(0)
    table = random.permutation((num_decoding + 2) * 16).reshape(-1, 16).astype(np.int32)
    table[3:num_decoding, :9] = table[3, :9]
    positions = np.append([0, 15, 16], random.integers(9 * 16, 256, num_decoding - 3)).astype(np.int32)
    shared_rows, prefill_rows = kernels.tile_rows(device, cache.keys.dtype, cache.keys.shape[-1], group)
    shared, decode = decoding_tiles(table, np.arange(num_decoding), positions, shared_rows // group)
    assert len(shared)
    starts, lengths = np.array([0, 139]), np.array([37, 70])
    runs, offsets, counts = cut_runs(lengths, prefill_rows // group)
    firsts = num_decoding + np.array([0, 37])[runs] + offsets
    prefill = make_tiles(firsts, counts, num_decoding + runs, 0, starts[runs] + offsets + counts)
    positions = np.concatenate([positions, np.arange(37), 139 + np.arange(70)], dtype=np.int32)
    arrays = (positions, positions, positions, shared, decode, np.vstack([prefill, 0 * prefill[:1]]), table)
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


@pytest.mark.parametrize(
    ("num_kv_heads", "group", "dim", "scoring", "precision"),
    [
        (2, 4, 128, Scoring(0.09), "half"),
        (2, 4, 128, Scoring(0.09), "fp8"),
        (1, 3, 64, Scoring(0.125), "float32"),
        (1, 2, 80, Scoring(0.2, window=50, softcap=5.0), "half"),
        (1, 1, 256, Scoring(0.06), "half"),
    ],
)
def test_attend(device, dtype, num_kv_heads, group, dim, scoring, precision):
    dtype = torch.float32 if precision == "float32" else dtype
    for num_decoding in (40, 1700) if device.type == "cuda" else (30,):
        cache = random_cache((num_decoding + 2) * 16, num_kv_heads, dim, FP8 if precision == "fp8" else dtype, device)
        queries = torch.randn(num_decoding + 107, num_kv_heads * (group + 2), dim, device=device, dtype=dtype)
        queries = queries[:, : num_kv_heads * group]
        batch = mixed_batch(plain, cache, group, num_decoding, torch.device("cpu"))
        expected = plain.attend(queries.cpu(), batch, on_cpu(cache), scoring)
        batch = mixed_batch(fused, cache, group, num_decoding, device)
        assert_close(
            fused.attend(queries, batch, cache, scoring),
            expected,
            FP8 if precision == "fp8" and device.type == "cpu" else None,
        )
        if precision == "fp8":
            assert_close(fused.attend(queries, batch, cache, scoring, 0.02), to_fp8(expected, 0.02).to(device))


def test_draw(device, dtype):
    filters = [
        (0, 0, 1, 0),
        (0.7, 0, 1, 0),
        (1, 5, 1, 0),
        (1, 0, 0.3, 0),
        (1.5, 50, 0.6, 0),
        (1, 0, 1, 0.4),
        (1, 9, 0.9, 0),
    ]
    filters = torch.tensor(filters, device=device).repeat(40 if device.type == "cuda" else 3, 1)
    logits = (3 * torch.randn(len(filters), 9001, device=device)).to(dtype)
    logits[6::7, 4:] = -torch.inf  # fewer tokens are left than top_k asks for
    logits[0, [17, 5000, 4096]] = 99  # ties go to the first
    logits[1], logits[2] = torch.nan, -torch.inf
    keys = torch.randint(-(2**63), 2**63 - 1, (len(filters),), device=device)
    tokens = fused.draw(logits, filters, keys).tolist()
    assert tokens[:3] == [17, -1, -1]
    assert tokens == plain.draw(logits.cpu(), filters.cpu(), keys.cpu()).tolist()


def test_penalize(device):
    num_lines = 300 if device.type == "cuda" else 3
    logits = torch.randn(num_lines, 700, device=device)
    penalties = torch.rand(num_lines, 3, device=device) + 0.5
    history = torch.randint(700, (500, PAGE_TOKENS), device=device, dtype=torch.int32)
    table = torch.randint(500, (num_lines, 90), device=device, dtype=torch.int32)
    sequences = [(num_lines - 1 - line, 20 + line, [20 + line, 400, 1400][line % 3]) for line in range(num_lines)]
    operands = (penalties, torch.tensor(sequences, device=device, dtype=torch.int32), table, history)
    expected = logits.cpu().clone()
    plain.penalize(expected, *(operand.cpu() for operand in operands))
    fused.penalize(logits, *operands)
    assert_close(logits, expected)
