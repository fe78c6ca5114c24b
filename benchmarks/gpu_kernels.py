"""Times the main GPU kernels alone, on random operands: the median of replays in a CUDA graph.

python benchmarks/gpu_kernels.py [PART OF A NAME]
"""

import sys
from functools import partial

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from tokenmill.executors.builtin import kernels
from tokenmill.executors.builtin.description import Activation, Routing
from tokenmill.executors.builtin.kernels import mxfp4
from tokenmill.executors.builtin.kernels.operands import FP8, PER_TOKEN, PLAIN, Batch, Form, KvCache, Scoring, to_fp8
from tokenmill.executors.builtin.models.linear import make_linear, make_matrices
from tokenmill.executors.builtin.models.weights import Weight
from tokenmill.executors.builtin.scheduling.layout import PAGE_TOKENS, Table
from tokenmill.executors.builtin.scheduling.tiles import TileSizes, cut_runs, make_tiles

SILU = Activation("silu")


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def integers(array):
    return torch.tensor(array, dtype=torch.int32, device="cuda")


def attention(kind, count, length, kv_heads, group, dim, fp8=False, latent=False):
    """A call, and the operations of a prefill or the bytes of a decode."""
    key_dim, num_pages = 64 if latent else dim, count * -(-length // PAGE_TOKENS)
    parts = [random(num_pages, kv_heads, PAGE_TOKENS, width) for width in (key_dim, dim)]
    pages = torch.cat([part.flatten(1) for part in parts], 1)
    pages, sizes = to_fp8(pages, 1 / 64) if fp8 else pages, [part[0].numel() for part in parts]
    keys, values = (part.unflatten(1, (kv_heads, PAGE_TOKENS, -1)) for part in pages.split(sizes, 1))
    cache = KvCache(keys, values, Table(), *[1 / 64 if fp8 else 1.0] * 2)
    table = integers(np.random.default_rng(0).permutation(num_pages).reshape(count, -1))
    tile_sizes, none = TileSizes(*kernels.tile_tokens(values, group)), integers(np.zeros((0, 5)))
    if kind == "decode":
        num_tokens, work = count, pages.nbytes
        tiles = integers(make_tiles(np.arange(count), 1, np.arange(count), 0, np.full(count, length))), none
    else:
        num_tokens, work = count * length, count * length**2 * kv_heads * group * 2 * dim
        runs, offsets, counts = cut_runs(np.full(count, length), tile_sizes.prefill)
        prefill = make_tiles(runs * length + offsets, counts, runs, 0, offsets + counts)
        tiles = none, integers(prefill[np.argsort(-prefill[:, 4], kind="stable")])
    batch = Batch(none, none, none, none, *tiles, none, none, table, tile_sizes)
    queries = random(num_tokens, kv_heads * group, key_dim)
    latents = random(num_tokens, group, dim) if latent else None
    form = Form(0.01) if fp8 and not latent else PLAIN
    return partial(kernels.attend, queries, batch, cache, Scoring(dim**-0.5), form, None, latents), work


def gated_product(num_tokens, width, inner, is_fused):
    linear = make_linear(Weight(random(2 * inner, width) / 64).rounded((0, 0)), torch.bfloat16, PER_TOKEN)
    inputs = kernels.quantize(random(num_tokens, width), PER_TOKEN)

    def apart():
        return kernels.gate(*linear(inputs), SILU, PER_TOKEN)

    return partial(linear.gated, inputs, SILU, PER_TOKEN) if is_fused else apart, 4 * num_tokens * width * inner


def experts(kind, num_tokens, count, top_k, width, inner):
    def matrices(height, depth):
        if kind == "mxfp4":
            codes = torch.randint(256, (count, height, depth // 2), dtype=torch.uint8, device="cuda")
            return mxfp4.pack(codes, torch.full_like(codes[..., : depth // mxfp4.BLOCK], 120))
        weight = Weight(random(count, height, depth) / 64)
        return make_matrices(weight.rounded((128, 128)) if kind == "fp8" else weight, PER_TOKEN)

    usage = torch.zeros(2, dtype=torch.int64, device="cuda")
    routes = kernels.route(random(num_tokens, count).float(), Routing(top_k), None, None, range(count), usage)
    up, down = matrices(2 * inner, width), matrices(width, inner)
    form = PER_TOKEN if up.values.dtype == FP8 else PLAIN
    inputs, gated = (
        kernels.quantize(random(*shape), form) for shape in [(num_tokens, width), (num_tokens * top_k, inner)]
    )

    def both():
        kernels.multiply(*inputs, up, torch.bfloat16, routes, SILU)
        kernels.multiply(*gated, down, torch.bfloat16, routes)

    return both, 6 * num_tokens * top_k * width * inner


CASES = {
    "prefill attention, 8B, FP8 KV, 4 x 2,048": partial(attention, "prefill", 4, 2048, 8, 4, 128, fp8=True),
    "prefill attention, 8B, FP8 KV, 2 x 5,000": partial(attention, "prefill", 2, 5000, 8, 4, 128, fp8=True),
    "prefill attention, 8B, bf16, 4 x 2,048": partial(attention, "prefill", 4, 2048, 8, 4, 128),
    "prefill attention, Qwen3.5, bf16, 4 x 2,048": partial(attention, "prefill", 4, 2048, 2, 8, 256),
    "decode attention, 8B, FP8 KV, 512 x 1,504": partial(attention, "decode", 512, 1504, 8, 4, 128, fp8=True),
    "decode attention, 8B, bf16, 512 x 1,504": partial(attention, "decode", 512, 1504, 8, 4, 128),
    "decode attention, GLM's latent, bf16, 512 x 1,248": partial(
        attention, "decode", 512, 1248, 1, 20, 512, False, True
    ),
    "decode attention, GLM's latent, FP8, 512 x 1,248": partial(attention, "decode", 512, 1248, 1, 20, 512, True, True),
    "gated product, 8B FP8, 8,192 tokens, fused": partial(gated_product, 8192, 4096, 14336, is_fused=True),
    "gated product, 8B FP8, 8,192 tokens, apart": partial(gated_product, 8192, 4096, 14336, is_fused=False),
    **{
        f"experts, Qwen3-30B, {kind}, {count:,} tokens": partial(experts, kind, count, 128, 8, 2048, 768)
        for kind in ("bf16", "fp8")
        for count in (512, 2048, 8192)
    },
    **{
        f"experts, gpt-oss-20b, {count:,} tokens": partial(experts, "mxfp4", count, 32, 4, 2880, 2880)
        for count in (1152, 8192)
    },
}


def main():
    for name, prepare in CASES.items():
        if all(part in name for part in sys.argv[1:]):
            call, work = prepare()
            seconds = do_bench_cudagraph(call, rep=5, return_mode="median") / 1e3
            rate = f"{work / seconds / 1e12:.2f} TB/s" if "decode" in name else f"{work / seconds / 1e12:.0f} TFLOP/s"
            print(f"{name:52}{seconds * 1e6:7,.0f} µs  {rate}", flush=True)


if __name__ == "__main__":
    main()
