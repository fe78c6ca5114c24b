"""Each Triton kernel against its torch counterpart: on the GPU where there is one, else in Triton's interpreter."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import Activation, Routing
from tokenmill.executors.builtin.device.cache import Cache
from tokenmill.executors.builtin.kernels import mxfp4
from tokenmill.executors.builtin.kernels.operands import (
    FP8,
    PER_TOKEN,
    PLAIN,
    Batch,
    Branches,
    Form,
    HeadNorms,
    Join,
    KvCache,
    Scaled,
    Scoring,
    to_fp8,
)
from tokenmill.executors.builtin.models.linear import make_linear, make_matrices
from tokenmill.executors.builtin.models.weights import Weight
from tokenmill.executors.builtin.scheduling.layout import CHUNK_TOKENS, PAGE_TOKENS, StateNeed, Table, lay_out
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, cut_runs, decoding_tiles, make_tiles

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2, FP8: 5e-2}
FORMS = [PLAIN, Form(0.2), PER_TOKEN]
ACTIVATIONS = [Activation("silu"), Activation("gelu"), Activation("gelu_tanh"), Activation("clamped", 1.7, 0.8)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    return torch.device("cpu" if request.param == "interpreter" else "cuda")


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16  # the interpreter cannot compute in bfloat16


def assert_close(actual, expected, dtype=None):
    if isinstance(actual, Scaled):
        if expected.scales is not None:
            assert_close(actual.scales, expected.scales, torch.bfloat16)
        return assert_close(actual.values, expected.values)
    assert actual.dtype == expected.dtype
    tolerance = TOLERANCE[dtype or actual.dtype]
    if actual.dtype == FP8 and actual.is_cpu:
        tolerance *= 4  # the interpreter drops the carry when it rounds to FP8
    actual, expected = actual.float().cpu().flatten(1), expected.float().cpu().flatten(1)
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def on_cpu(operand):
    """A copy with the same strides."""
    if isinstance(operand, torch.Tensor):
        return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype).copy_(operand)
    if dataclasses.is_dataclass(operand):
        return type(operand)(**{name: {} if name == "memo" else on_cpu(value) for name, value in vars(operand).items()})
    return operand._make(map(on_cpu, operand)) if hasattr(operand, "_make") else operand


def fused(name, *operands):
    with mock.patch.object(kernels, "uses_triton", return_value=True):
        return getattr(kernels, name)(*operands)


def both(name, *operands):
    """The kernel's result, its counterpart's, and the operands as that left them."""
    copies = [on_cpu(operand) for operand in operands]
    return fused(name, *operands), getattr(kernels, name)(*copies), copies


def random_cache(num_pages, num_kv_heads, dims, dtype, device, table=None):
    """Its pages hold something else too."""
    sizes = [num_kv_heads * PAGE_TOKENS * dim for dim in dims]
    pages = torch.randn(num_pages, sum(sizes) + 128, device=device)
    pages = to_fp8(pages, 0.1) if dtype == FP8 else pages.to(dtype)
    keys, values = (part.unflatten(1, (num_kv_heads, PAGE_TOKENS, -1)) for part in pages[:, 128:].split(sizes, 1))
    return KvCache(keys, values, table or Table(), *((0.1, 0.2) if dtype == FP8 else ()))


def make_batch(device, positions, slots, table, shared=(), decode=(), prefill=(), runs=(), chunks=(), sizes=None):
    tiles = (np.reshape(kind, (-1, 5)) for kind in (shared, decode, prefill, runs, chunks))
    arrays = (positions, positions, slots, *tiles, table)
    return Batch(*(torch.tensor(np.array(array), dtype=torch.int32, device=device) for array in arrays), sizes)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("case", ["before", "around", "after"])
def test_add_norm(device, dtype, form, case):
    residual, update = torch.randn(2, 5, 576, device=device, dtype=dtype)
    weight, update_weight = torch.randn(2, 576, device=device)
    update = Scaled(update, torch.rand(5, 1, device=device) if form.per_token else None)
    join = Join() if case == "before" else Join(update_weight, 0.5, 1.5)
    normed, expected, (expected_residual, *_) = both(
        "add_norm", residual, update, join, None if case == "after" else weight, 1e-5, form
    )
    assert_close(normed, expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("form", [PLAIN, PER_TOKEN], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_gate(device, dtype, activation, form):
    gate_up = torch.randn(5, 2 * 3000, device=device, dtype=dtype)
    scales = 1 + torch.rand(5, 1, device=device) if form.per_token else None
    assert_close(*both("gate", gate_up, scales, activation, form)[:2])


@pytest.mark.parametrize("case", ["rotated", "normed", "unrotated", "fp8"])
def test_rotate_and_cache(device, dtype, case):
    cache = random_cache(4, 3, (80, 80), FP8 if case == "fp8" else dtype, device, Table(1, 1))
    heads = torch.randn(6, 9 + 2 * 3, 80, device=device, dtype=dtype).split([9, 3, 3], 1)
    batch = make_batch(device, [5, 17, 63, 18, 40, 1], [0, 0, 0, 1, 1, 1], [[0, 1, 3], [0, 2, 0]])
    rotations = None if case == "unrotated" else torch.randn(6, 48 if case == "normed" else 80, device=device)
    norms = HeadNorms(*torch.randn(3, 80, device=device), 1e-6) if case == "normed" else HeadNorms()
    *_, (queries, _, _, _, expected, *_) = both("rotate_and_cache", *heads, batch, cache, rotations, norms)
    assert_close(heads[0], queries)
    assert_close(cache.keys, expected.keys)
    assert_close(cache.values, expected.values)


def mixed_batch(cache, group, num_decoding, device, most_tokens):
    """Sequences that decode, all but three of them behind one prefix of 9 pages, then two prefills."""
    random, sizes = np.random.default_rng(0), TileSizes(*fused("tile_tokens", cache.values, group))
    table = random.permutation((num_decoding + 2) * 16).reshape(-1, 16).astype(np.int32)
    table[3:num_decoding, :9] = table[3, :9]
    positions = np.append([0, 15, 16], random.integers(9 * 16, 248, num_decoding - 3)).astype(np.int32)
    num_tokens = np.where(np.arange(num_decoding) % 4, 1, 1 + np.arange(num_decoding) // 4 % most_tokens)
    shared, decode = decoding_tiles(table, np.arange(num_decoding), positions, max(sizes.shared, 16), num_tokens)
    assert len(shared)
    owners, depths, _ = cut_runs(num_tokens, 1)
    positions = positions[owners] + depths
    starts, lengths = np.array([0, 139]), np.array([37, 70])
    runs, offsets, counts = cut_runs(lengths, sizes.prefill)
    firsts = len(positions) + np.array([0, 37])[runs] + offsets
    prefill = make_tiles(firsts, counts, num_decoding + runs, 0, starts[runs] + offsets + counts)
    positions = np.concatenate([positions, np.arange(37), 139 + np.arange(70)])
    sizes = TileSizes(max(sizes.shared, 16), sizes.prefill, most_tokens)
    return make_batch(
        device, positions, positions, table, shared, decode, np.vstack([prefill, 0 * prefill[:1]]), sizes=sizes
    )


@pytest.mark.parametrize(
    ("num_kv_heads", "group", "dim", "precision", "feature"),
    [
        (2, 4, 128, "half", "sinks"),
        (2, 4, 128, "fp8", None),
        (1, 3, 64, "float32", None),
        (1, 2, 80, "half", "window"),
        (1, 1, 256, "half", "gates"),
        (1, 3, 128, "half", "latent"),
        (1, 3, 64, "half", "drafts"),
        pytest.param(2, 4, 128, "fp8", "drafts", marks=pytest.mark.gpu),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for precision in ("half", "fp8")
            for case in [
                (1, 20, 512, precision, "latent"),
                (1, 8, 512, precision, None),
                (2, 2, 256, precision, "window"),
            ]
        ),
    ],
)
def test_attend(device, dtype, num_kv_heads, group, dim, precision, feature):
    dtype, num_heads = torch.float32 if precision == "float32" else dtype, num_kv_heads * group
    key_dim = 64 if feature == "latent" else dim
    sinks = 4 + torch.randn(num_heads, device=device) if feature == "sinks" else None
    scoring = Scoring(0.2, window=50, softcap=5.0) if feature == "window" else Scoring(dim**-0.5, sinks=sinks)
    for num_decoding in (40, 1700) if device.type == "cuda" and dim <= 128 else (30,):
        cache = random_cache(
            (num_decoding + 2) * 16, num_kv_heads, (key_dim, dim), FP8 if precision == "fp8" else dtype, device
        )
        batch = mixed_batch(
            cache, group, num_decoding, device, most_tokens=8 if feature == "drafts" else 1 + bool(feature)
        )
        queries, gates = torch.randn(len(batch.slots), 2 * num_heads, key_dim, device=device, dtype=dtype).chunk(2, 1)
        latents = torch.randn(len(queries), num_heads, dim, device=device, dtype=dtype) if feature == "latent" else None
        operands = (queries, batch, cache, scoring)
        attended, expected, _ = both("attend", *operands, PLAIN, gates if feature == "gates" else None, latents)
        assert_close(attended, expected, FP8 if precision == "fp8" and device.type == "cpu" else None)
        if precision == "fp8" and not feature:
            assert_close(fused("attend", *operands, Form(0.02)), to_fp8(expected, 0.02).to(device))


def prompts_batch(cache, group, starts, lengths, table):
    sizes, starts, lengths = TileSizes(*fused("tile_tokens", cache.values, group)), np.array(starts), np.array(lengths)
    runs, offsets, counts = cut_runs(lengths, sizes.prefill)
    tiles = make_tiles((lengths.cumsum() - lengths)[runs] + offsets, counts, runs, 0, starts[runs] + offsets + counts)
    slots, places, _ = cut_runs(lengths, 1)
    padded = np.vstack([tiles, 0 * tiles[:3]])
    return make_batch(cache.keys.device, starts[slots] + places, slots, table, prefill=padded, sizes=sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group", "dim", "stored", "window"),
    [
        (4, 128, FP8, 0),
        (7, 128, torch.bfloat16, 0),
        (1, 128, torch.float16, 300),
        (20, 128, FP8, 128),
        (8, 256, FP8, 0),
        (2, 256, torch.bfloat16, 300),
    ],
    ids=str,
)
def test_attend_over_more_prompts_than_the_gpu_takes_at_once(group, dim, stored, window):
    """All that a prompt does not see is NaN, and a window's table is a ring."""
    starts, lengths = [0, 0, 127, 1000, 16, 1900] + [0] * 40, [700, 1, 130, 333, 112, 45] + [65] * 40
    ring = Table(0, 63 if window else -1)
    cache = random_cache(len(starts) * 128, 3, (dim, dim), stored, torch.device("cuda"), ring)
    table = np.random.default_rng(0).permutation(len(cache.keys)).reshape(len(starts), -1)
    is_unseen = np.ones((len(cache.keys), PAGE_TOKENS), np.bool_)
    for pages, start, length in zip(table, starts, lengths, strict=True):
        positions = np.arange(max(start - window + 1, 0) // PAGE_TOKENS * PAGE_TOKENS if window else 0, start + length)
        is_unseen[pages[ring.columns(positions // PAGE_TOKENS)], positions % PAGE_TOKENS] = False
    batch, scoring = prompts_batch(cache, group, starts, lengths, table), Scoring(dim**-0.5, window)
    queries = torch.randn(
        sum(lengths), 3 * group, dim, device="cuda", dtype=torch.bfloat16 if stored == FP8 else stored
    )
    expected = kernels.attend(*map(on_cpu, (queries, batch, cache, scoring)))
    for part in (cache.keys, cache.values):
        part.view(torch.int8).transpose(1, 2)[torch.from_numpy(is_unseen).cuda()] = -1
    assert_close(kernels.attend(queries, batch, cache, scoring), expected)


def test_prompts_get_multiprocessors_by_their_share_of_the_work(device):
    from tokenmill.executors.builtin.kernels.fused.hopper.share import Decoding, prefill_share

    def share(num_decoding, num_tiles, window=0, most=1.0):
        prefill = [[0, 32, 0, 0, 2000]] * num_tiles + [[0] * 5] * 3
        batch = make_batch(device, [], [], [], decode=[[0, 1, 0, 0, 5000]] * num_decoding, prefill=prefill)
        return prefill_share(batch, window, Decoding(0.4, most), 1, 132).tolist()

    assert share(0, 1100) == [1100, 132]
    assert share(200, 0) == [0, 1]
    assert 1 < share(2000, 64)[1] < share(200, 64)[1] < share(200, 64, window=512)[1] < 132
    assert share(2000, 64, most=0.25) == [64, 99]


def decoding_batch(cache, group, lengths, table, most_tokens=1):
    """The lengths include the step's tokens."""
    slots, lengths = np.arange(len(lengths)), np.array(lengths)
    counts = np.minimum(most_tokens - slots % most_tokens, lengths)
    owners, nths, _ = cut_runs(counts, 1)
    tiles = np.vstack([make_tiles(counts.cumsum() - counts, counts, slots, 0, lengths), np.zeros((3, 5))])
    sizes = TileSizes(*fused("tile_tokens", cache.values, group), most_tokens)
    return make_batch(cache.keys.device, (lengths - counts)[owners] + nths, owners, table, decode=tiles, sizes=sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_kv_heads", "group", "most_tokens"),
    [(3, 1, 1), (1, 7, 1), (4, 8, 1), (3, 1, 8), (2, 2, 4), (2, 3, 8), (1, 4, 64), (4, 8, 8)],
)
def test_attend_for_more_sequences_than_the_gpu_takes_at_once(num_kv_heads, group, most_tokens):
    """All that a sequence does not see is NaN, and so is all beside its queries."""
    random = np.random.default_rng(0)
    cache = random_cache(600 * 40, num_kv_heads, (128, 128), FP8, torch.device("cuda"))
    lengths = np.append([1, 16, 17, 127, 128, 129, 640], random.integers(1, 640, 593))
    table = random.permutation(len(cache.keys)).reshape(len(lengths), -1)
    batch = decoding_batch(cache, group, lengths, table, most_tokens)
    shape = (len(batch.slots), num_kv_heads * group + 2, 128)
    heads = torch.full(shape, torch.nan, device="cuda", dtype=torch.bfloat16)
    operands = (heads[:, :-2].normal_(), batch, cache, Scoring(128**-0.5))
    expected = kernels.attend(*map(on_cpu, operands))
    slots, positions = np.nonzero(np.arange(640) >= lengths[:, None])
    for part in (cache.keys, cache.values):
        part.view(torch.int8)[table[slots, positions // PAGE_TOKENS], :, positions % PAGE_TOKENS] = -1
    assert_close(kernels.attend(*operands), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_attend_in_fp8_is_as_exact_after_128_000_tokens(kind):
    cache = random_cache(8192, 1, (128, 128), FP8, torch.device("cuda"))
    table = np.random.default_rng(0).permutation(8192)[None]
    batch = prompts_batch(cache, 4, [128_000], [64], table)
    if kind == "decode":
        batch = decoding_batch(cache, 4, [128_000, 128_063], table.repeat(2, 0))
    queries = 3 * torch.randn(len(batch.slots), 4, 128, device="cuda", dtype=torch.bfloat16)
    expected = kernels.attend(on_cpu(queries).float(), on_cpu(batch), on_cpu(cache), Scoring(128**-0.5))
    assert_close(kernels.attend(queries, batch, cache, Scoring(128**-0.5)).float(), expected, torch.bfloat16)


@pytest.mark.parametrize(
    ("group", "dim", "precision", "window"),
    [
        (2, 32, "half", 0),
        (1, 32, "half", 20),
        *(
            pytest.param(group, dim, precision, window, marks=pytest.mark.gpu)
            for precision in ("half", "fp8")
            for group, dim, window in [(4, 128, 0), (3, 64, 20)]
        ),
    ],
)
def test_attend_in_trees(device, dtype, group, dim, precision, window):
    """Two sequences behind one prefix, with 63 drafts and with 4. The last of each follows its root."""
    cache, random = (
        random_cache(16, 1, (dim, dim), FP8 if precision == "fp8" else dtype, device),
        np.random.default_rng(0),
    )
    table, roots, counts = np.array([range(8), [0, 1, *range(8, 14)]]), [40, 33], [64, 5]
    slots, nths, _ = cut_runs(np.array(counts), 1)
    paths = []
    for slot, nth in zip(slots, nths, strict=True):
        gap = nth if nth == counts[slot] - 1 else nth and random.integers(1, nth + 1)
        paths.append([*paths[-gap], nth] if nth else [0])
    skipped = [sum(1 << int(path[-1] - nth) for nth in range(path[-1]) if nth not in path) for path in paths]
    positions = [roots[slot] + len(path) - 1 for slot, path in zip(slots, paths, strict=True)]
    tiles = [0, 69, 0, 0, 32], [[0, 64, 0, 32, 104], [64, 5, 1, 32, 38]]
    batch = make_batch(device, positions, slots, table, *tiles, sizes=TileSizes(69, 16, 64))
    branches = Branches(*(torch.tensor(each, device=device) for each in (np.array(roots)[slots] + nths, skipped)))
    queries = torch.randn(69, group, dim, device=device, dtype=dtype)
    operands = (queries, dataclasses.replace(batch, branches=branches), cache, Scoring(dim**-0.5, window))
    assert_close(*both("attend", *operands)[:2])


@pytest.mark.parametrize(
    ("routing", "own"),
    [
        (Routing(3), range(24)),
        (Routing(2, normalizes=False, factor=2.0, num_groups=6, top_groups=2), range(8, 16)),
        (Routing(4, by_sigmoid=True, num_groups=4, top_groups=2), range(12, 24)),
    ],
)
def test_route(device, routing, own):
    logits = torch.randn(40, 25, device=device)[:, :24]
    logits[:, 13] += 3  # more pairs than a tile has
    extras = torch.rand(2, 24, device=device)
    for _ in range(2):  # the counters are left as they were found
        usage = torch.zeros(2, dtype=torch.int64, device=device)
        routes, expected, (*_, expected_usage) = both(
            "route", logits, routing, extras[0] if routing.by_sigmoid else None, extras[1], own, usage
        )
        assert torch.allclose(routes.weights.cpu(), expected.weights, atol=1e-5)
        assert pairs_by_expert(routes) == pairs_by_expert(expected)
        assert usage.tolist() == expected_usage.tolist()
    logits[:] = torch.nan  # as a padding token's may be
    assert (
        sum(map(len, pairs_by_expert(fused("route", logits, routing, None, None, range(24), usage)).values()))
        == 40 * routing.top_k
    )


def pairs_by_expert(routes):
    found = {}
    for expert, first, count in routes.tiles.tolist():
        if count:
            found.setdefault(expert, set()).update(routes.pairs[expert, first : first + count].tolist())
    return found


def random_matrices(kind, shape, dtype, device):
    if kind == "mxfp4":
        pairs = torch.randint(256, (*shape[:2], shape[2] // 2), dtype=torch.uint8, device=device)
        return mxfp4.pack(
            pairs, torch.randint(118, 124, (*shape[:2], shape[2] // 32), dtype=torch.uint8, device=device)
        )
    weight = Weight((torch.randn(shape, device=device) / 16).to(dtype))
    return make_matrices(
        weight if kind == "half" else weight.rounded((128, 64) if kind == "blocks" else (1, 0)), PER_TOKEN
    )


@pytest.mark.parametrize("kind", ["half", "rows", "blocks", "mxfp4"])
def test_multiply_and_combine(device, dtype, kind):
    matrices = random_matrices(kind, (4, 136, 160), dtype, device)
    matrices = dataclasses.replace(matrices, bias=torch.randn(4, 136, device=device))
    for count in (7, 100, 300, 500) if device.type == "cuda" else (7, 150) if kind == "half" else (7,):
        inputs, shared = (
            torch.randn(count, 160, device=device, dtype=dtype),
            torch.randn(count, 68, device=device, dtype=dtype),
        )
        inputs = kernels.quantize(inputs, PER_TOKEN if kind in ("rows", "blocks") else PLAIN)
        assert_close(*both("multiply", *inputs, matrices, dtype)[:2])

        logits, usage = torch.randn(count, 6, device=device), torch.zeros(2, dtype=torch.int64, device=device)
        routes = fused("route", logits, Routing(2), None, None, range(1, 5), usage)
        outputs, expected, _ = both("multiply", *inputs, matrices, dtype, routes, ACTIVATIONS[0])
        total = fused("combine", outputs, routes.weights, shared, logits[:, 5])
        assert_close(total, kernels.combine(expected, routes.weights.cpu(), shared.cpu(), logits[:, 5].cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[1:], ids=str)
@pytest.mark.parametrize(("block", "width"), [((0, 0), 512), ((1, 0), 512), ((128, 128), 512), ((128, 128), 384)])
def test_fp8_products(block, width, form):
    spreads = 4 ** torch.rand(2, 1, width // 128, 1)
    weight = Weight((torch.randn(2, 128, width // 128, 128) * spreads).view(256, width)).rounded(block)
    on_gpu = make_linear(Weight(weight.values.cuda(), weight.scales.cuda(), weight.block), torch.bfloat16, form)
    for count in (1, 30, 64):
        inputs = (torch.randn(count, width) * 4 ** torch.rand(count, 1)).bfloat16()
        inputs = kernels.quantize(inputs.cuda(), form)
        assert_close(on_gpu(inputs).applied(), make_linear(weight, torch.bfloat16, form)(on_cpu(inputs)).applied())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "form", "activation"),
    [((0, 0), FORMS[1], ACTIVATIONS[0]), ((1, 0), PER_TOKEN, ACTIVATIONS[2]), (None, PLAIN, ACTIVATIONS[0])],
    ids=str,
)
def test_gated_products_of_many_tokens(block, form, activation):
    """Neither the tokens, the outputs nor the inputs are a whole number of tiles."""
    weight = Weight((torch.randn(2 * 4048, 272) * 4 ** torch.rand(2 * 4048, 1) / 32).bfloat16())
    weight = weight.rounded(block) if block else weight
    on_gpu = make_linear(
        Weight(weight.values.cuda(), block and weight.scales.cuda(), weight.block), torch.bfloat16, form
    )
    inputs = kernels.quantize((torch.randn(4300, 272) * 4 ** torch.rand(4300, 1)).bfloat16().cuda(), form)
    exact = on_cpu(inputs if block else Scaled(inputs.values.float()))
    expected = make_linear(weight, torch.float32, form).gated(exact, activation, PLAIN).values
    assert_close(on_gpu.gated(inputs, activation, PLAIN).values, expected.bfloat16())


@pytest.mark.gpu
def test_gated_products_in_fp8_lose_no_more_than_one_scale_for_each_token_does():
    """Tokens and tiles lie far apart in size, and the second call follows a first of another size."""
    spreads = 30 ** torch.rand(2 * 4048 // 16, 1).repeat_interleave(16, 0).sort(0).values
    weight = Weight((torch.randn(2 * 4048, 272) * spreads / 256).bfloat16()).rounded((1, 0))
    on_gpu = make_linear(Weight(weight.values.cuda(), weight.scales.cuda()), torch.bfloat16, PER_TOKEN)
    for size in (1e-3, 1, 1):
        inputs = (size * torch.randn(4300, 272) * 100 ** torch.rand(4300, 1)).bfloat16().cuda()
        inputs = kernels.quantize(inputs, PER_TOKEN)
        exact = on_gpu.gated(inputs, ACTIVATIONS[0], PLAIN).values.float()
        rounded = on_gpu.gated(inputs, ACTIVATIONS[0], PER_TOKEN), kernels.quantize(exact, PER_TOKEN)
        errors, usual = ((each.values.float() * each.scales * PER_TOKEN.scale - exact).norm(dim=1) for each in rounded)
        assert (errors < exact.norm(dim=1) / 16).all()  # the most that FP8 rounds by
        assert (errors / usual).mean() < 1.1


def test_linear_attention(device, dtype):
    """A prompt in two steps, beside a sequence that decodes one or two tokens at a time and takes some back."""
    dim = 128 if device.type == "cuda" else 16
    need = StateNeed(1, 2, dim, dtype.itemsize)
    layout = lay_out([need], 16, 16)
    model = SimpleNamespace(cache_needs=[need], dtype=dtype)
    caches = [Cache(model, layout, 2 * layout.columns, place).layers[0] for place in (device, torch.device("cpu"))]
    table = np.random.default_rng(0).permutation(2 * layout.columns).reshape(2, -1)
    taps, rates, biases = (
        torch.randn(4, 4, dim, device=device),
        -torch.rand(2, device=device) / 8,
        torch.randn(2, device=device),
    )
    for decoding, (slot, start, end) in [
        (None, (0, 0, 2)),
        ((2, 4), (1, 0, 70)),
        ((3, 5), (1, 70, 75)),
        ((5, 7), (1, 0, 1)),
        ((7, 8), (1, 1, 2)),
        ((8, 9), (1, 2, 3)),
    ]:
        first, last = decoding or (0, 0)
        count, length = last - first, end - start
        chunks = [[count + at, min(CHUNK_TOKENS, length - at), slot, 0, 0] for at in range(0, length, CHUNK_TOKENS)]
        tiles = {"decode": [0, count, 0, 0, last], "runs": [count, length, slot, start, end], "chunks": chunks}
        batch = make_batch(
            device, [*range(first, last), *range(start, end)], [0] * count + [slot] * length, table, **tiles
        )
        inputs = (1 + torch.randn(count + length, 6, dim, device=device)).to(dtype)  # like keys are the hard case
        gates = torch.randn(count + length, 2, 2, device=device, dtype=dtype)

        mixed = fused("convolve", inputs[:, :4], taps, batch, caches[0], 1)
        assert_close(mixed, kernels.convolve(inputs[:, :4].cpu(), taps.cpu(), on_cpu(batch), caches[1], 1))
        outputs = fused("delta_rule", mixed, gates, rates, biases, batch, caches[0])
        expected = kernels.delta_rule(*map(on_cpu, (mixed, gates, rates, biases, batch)), caches[1])
        assert_close(outputs, expected, torch.bfloat16 if device.type == "cpu" else FP8)
        assert_close(outputs[None], expected[None], torch.bfloat16)
    assert_close(*both("gated_norm", outputs, inputs[:, 4:], taps[0, 0], 1e-6, PER_TOKEN)[:2])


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
    tokens = fused("draw", logits, filters, keys).tolist()
    assert tokens[:3] == [17, -1, -1]
    assert tokens == kernels.draw(logits.cpu(), filters.cpu(), keys.cpu()).tolist()


def test_rule_out(device, dtype):
    logits = torch.randn(3, 9001, device=device, dtype=dtype)
    allowed = torch.randint(256, (3, 1200), device=device, dtype=torch.uint8)
    *_, (expected, _) = both("rule_out", logits, allowed)
    assert torch.equal(logits.cpu(), expected)
    assert (expected.isfinite().numpy() == np.unpackbits(allowed.cpu().numpy(), 1, 9001, "little")).all()


@pytest.mark.parametrize("has_branches", [False, True])
def test_penalize(device, has_branches):
    num_lines = 300 if device.type == "cuda" else 3
    logits = torch.randn(num_lines, 700, device=device)
    penalties = torch.rand(num_lines, 3, device=device) + 0.5
    history = torch.randint(700, (500, PAGE_TOKENS), device=device, dtype=torch.int32)
    table = torch.randint(500, (num_lines, 90), device=device, dtype=torch.int32)
    sequences = [(num_lines - 1 - line, 20 + line, [20 + line, 400, 1400][line % 3]) for line in range(num_lines)]
    operands = (penalties, torch.tensor(sequences, device=device, dtype=torch.int32), table, history)
    if has_branches:
        skipped = 2 * torch.randint(2**62, (num_lines,), device=device)
        skipped[::3] = 0  # those have no answer yet
        operands += (skipped,)
    expected = logits.cpu().clone()
    kernels.penalize(expected, *(operand.cpu() for operand in operands))
    fused("penalize", logits, *operands)
    assert_close(logits, expected)
