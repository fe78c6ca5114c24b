"""Medusa's and MTP's guesses are those of the published formulas, worked out here on transformers' layers."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from support.builtin import complete, make_setup, random_prompts, reference_model
from support.families import save_model
from support.models import TINY_VOCAB_SIZE, save_tiny_model
from support.shards import complete_sharded
from support.speculation import assert_same_results, drafting_from
from tokenmill.errors import InvalidJob
from tokenmill.executors import builtin
from tokenmill.executors.builtin.scheduling.layout import KvNeed
from tokenmill.executors.builtin.speculation.heads import HeadDrafter
from tokenmill.executors.builtin.speculation.payoff import Payoff
from tokenmill.executors.builtin.speculation.tree import HeadTree

WIDTH = 64
SAMPLING = {"max_tokens": 14, "ignore_eos": True, "logprobs": True, "n": 2, "temperature": 1e-4}
PROMPTS = random_prompts(3, longest=50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def save_medusa_heads(folder, has_products=True, width=WIDTH, prefix=""):
    """Three heads of two blocks."""
    torch.manual_seed(1)
    shapes = {f"{nth}.linear.weight": (width, width) for nth in (0, 1)} | {
        "0.linear.bias": (width,),
        "1.linear.bias": (width,),
    }
    shapes |= {"2.weight": (TINY_VOCAB_SIZE, width)} if has_products else {}
    weights = {f"{head}.{name}": 0.2 * torch.randn(shape) for head in range(3) for name, shape in shapes.items()}
    save_file({prefix + name: weight for name, weight in weights.items()}, folder / "medusa_lm_head.safetensors")
    return weights


def assert_guesses_match(model, logits_of, size=1, widths=(1,), **engine):
    """`logits_of` takes a text's ids, and gives [head, position, vocabulary]. Drafts are accepted meanwhile."""
    guesses, record = [], HeadDrafter.record
    engine |= {"dtype": "float32", "kv_tokens": 2048, "max_batch_tokens": 24, "max_batch_size": 6}

    def spy(drafter, drawing, tokens, confidences):
        record(drafter, drawing, tokens, confidences)
        for slot in set(drawing.slots.tolist()) & drafter._slots.sequences.keys():
            ids = [*drafter._slots.sequences[slot].row.request.input_ids, *drafter._slots.generated(slot)]
            guesses.append((ids, drafter._tokens[slot].tolist()))

    plain, _ = complete(model, PROMPTS, SAMPLING, speculation="none")
    with mock.patch.object(HeadDrafter, "record", spy), drafting_from(plain):
        assert_same_results(
            complete_sharded(model, PROMPTS, SAMPLING, tensor_parallel=size, **engine)
            if size > 1
            else complete(model, PROMPTS, SAMPLING, **engine)[0],
            plain,
            2e-3,
        )
    assert len(guesses) > 15
    for ids, tokens in guesses:
        with torch.no_grad():
            logits = logits_of(torch.tensor([ids]))[:, len(ids) - 2]
        best = torch.cat([own.topk(width).values for own, width in zip(logits, widths, strict=True)])
        assert (best - logits[np.repeat(range(len(widths)), widths), tokens]).abs().max() < 5e-3

    drafted, counters = complete(model, PROMPTS, SAMPLING, **engine)
    assert_same_results(drafted, plain, 2e-3)
    assert counters["draft_tokens"]


@pytest.mark.parametrize(
    ("has_products", "size", "device"),
    [(True, 2, "cpu"), (False, 1, "cpu"), pytest.param(True, 1, "cuda", marks=pytest.mark.gpu)],
)
def test_medusa(model, tmp_path, has_products, size, device):
    weights = save_medusa_heads(tmp_path, has_products, prefix="" if has_products else "medusa_head.")
    network = reference_model(model)

    def head(hidden, nth):
        for block in (f"{nth}.0.linear", f"{nth}.1.linear"):
            hidden = hidden + F.silu(F.linear(hidden, weights[f"{block}.weight"], weights[f"{block}.bias"]))
        return F.linear(hidden, weights.get(f"{nth}.2.weight", network.lm_head.weight))

    def logits_of(ids):
        return torch.cat([head(network.model(ids).last_hidden_state, nth) for nth in range(3)])

    settings = {
        "speculation": "medusa",
        "medusa_heads": str(tmp_path),
        "medusa_choices": [[0], [1], [0, 0], [1, 2], [1, 2, 0]],
    }
    assert_guesses_match(model, logits_of, size, (2, 3, 1), device=device, **settings)


@pytest.mark.parametrize(
    ("model_type", "device"),
    [("llama", "cpu"), ("qwen3_5_text", "cpu"), pytest.param("llama", "cuda", marks=pytest.mark.gpu)],
)
def test_a_tree_of_63_gets_more_right_than_its_first_path_unless_the_cache_cannot_branch(tmp_path, model_type, device):
    model = save_model(tmp_path / "model", model_type)
    zeros = {f"{head}.0.linear.weight": torch.zeros(WIDTH, WIDTH) for head in range(3)}
    save_file(zeros, tmp_path / "medusa_lm_head.safetensors")
    tree = [[a] for a in range(27)] + [[a, b] for a in range(4) for b in range(8)] + [[0, 0, c] for c in range(4)]
    sampling = {"max_tokens": 50, "ignore_eos": True, "logprobs": True, "temperature": 1.0}

    def run(**engine):
        return complete(model, PROMPTS[:2], sampling, device=device, dtype="float32", kv_tokens=2048, **engine)

    (on_path, path_counters), (in_tree, counters) = (
        run(speculation="medusa", medusa_heads=str(tmp_path), medusa_choices=choices)
        for choices in ([[0], [0, 0], [0, 0, 0]], tree)
    )
    plain, _ = run(speculation="none")
    assert_same_results(on_path, plain, 2e-3)
    assert_same_results(in_tree, plain, 2e-3)
    if model_type == "llama":
        assert counters["accepted_draft_tokens"] > path_counters["accepted_draft_tokens"] + 10
        assert counters["draft_tokens"] > 5 * path_counters["draft_tokens"]
    else:
        assert counters == path_counters


def test_a_tree_is_proposed_likeliest_first_and_a_narrow_window_gets_its_best_path():
    tree = HeadTree([(1, 0), (0,), (0, 1), (1,), (0, 1, 0)])
    tokens, chances, parents = tree.drafts(np.array([[10, 11, 20, 21, 30]]), np.array([[0.2, 0.6, 0.5, 0.25, 1]]))
    assert (tokens.tolist(), parents.tolist()) == ([[11, 20, 10, 21, 30]], [[-1, 0, -1, 2, 3]])
    assert chances[0] == pytest.approx([0.6, 0.3, 0.2, 0.05, 0.05])
    assert tree.for_cache([KvNeed(1, 1, 8, 8, 4, window=2)]).paths == [(0,), (0, 1), (0, 1, 0)]


def test_auto_tries_medusa_heads_and_gives_up_on_bad_ones(model, tmp_path):
    save_medusa_heads(tmp_path)
    sampling = SAMPLING | {"max_tokens": 100, "n": 1}
    with mock.patch.object(Payoff, "_pace", return_value=1.0):  # in place of the clock
        lines, counters = complete(model, PROMPTS[:1], sampling, speculation="auto", medusa_heads=str(tmp_path))
    assert_same_results(lines, complete(model, PROMPTS[:1], sampling, speculation="none")[0])
    assert 0 < counters["draft_tokens"] < 100  # of 300


@pytest.mark.parametrize(
    ("model_type", "size", "device"),
    [
        ("qwen3_5_text", 2, "cpu"),
        ("deepseek_v3", 1, "cpu"),
        pytest.param("qwen3_5_text", 1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_mtp(tmp_path, model_type, size, device):
    """The head's layer and final norm are those of a second model, which has only that layer."""
    is_qwen = model_type == "qwen3_5_text"
    model = save_model(
        tmp_path / "model", model_type, **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
    )
    one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    donor = save_model(tmp_path / "donor", model_type, num_hidden_layers=1, **one_layer)
    join, norms = 0.2 * torch.randn(WIDTH, 2 * WIDTH), 1 + 0.5 * torch.randn(2, WIDTH)
    stored = {name: value for path in donor.glob("*.safetensors") for name, value in load_file(path).items()}
    own = (join, *(norms - is_qwen * 1.0), stored["model.norm.weight"])
    if is_qwen:
        layer, names = (
            "mtp.layers.0.",
            [f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")],
        )
    else:
        layer, names = (
            "model.layers.2.",
            [f"model.layers.2.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")],
        )
    weights = {name.replace("model.layers.0.", layer): value for name, value in stored.items() if ".layers.0." in name}
    weights |= {f"{name}.weight": value.clone() for name, value in zip(names, own, strict=True)}
    with pytest.raises(InvalidJob, match="the checkpoint has no weights for it"):
        builtin.load(make_setup(model, speculation="mtp"))
    save_file(weights, model / "mtp.safetensors")
    index = json.loads((model / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(weights, "mtp.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    network, head = reference_model(model), reference_model(donor)

    def logits_of(ids):
        inputs = network.model.embed_tokens(ids[:, 1:]), network.model(ids[:, :-1]).last_hidden_state
        normed = [
            F.rms_norm(values, (WIDTH,), norm, network.config.rms_norm_eps)
            for values, norm in zip(inputs, norms, strict=True)
        ]
        return network.lm_head(head.model(inputs_embeds=F.linear(torch.cat(normed, 2), join)).last_hidden_state)

    assert_guesses_match(model, logits_of, size, speculation="mtp", device=device)


@pytest.mark.parametrize(
    ("heads", "settings", "message"),
    [
        (None, {"speculation": "medusa"}, "engine.medusa_heads: Medusa needs it"),
        (None, {"speculation": "mtp"}, "this model has no MTP head"),
        ("pickled", {}, "medusa_lm_head.pt can run code and is never loaded"),
        ("a model", {}, "has no Medusa weights"),
        ("cut short", {}, "cannot be read"),
        ("wider", {}, "another model's: they take a width of 96"),
        ("good", {"speculation": "ngram"}, "engine.medusa_heads: remove it"),
        ("good", {"medusa_choices": [[0] * depth for depth in range(1, 5)]}, "a path of 4, but there are 3 heads"),
        ("good", {"medusa_choices": [[0], *([0, rank] for rank in range(63))]}, "at most 63 paths"),
        ("good", {"medusa_choices": [[10**9]]}, "of numbers below 63"),
    ],
)
def test_what_cannot_draft_is_refused_before_loading(model, tmp_path, heads, settings, message):
    save_medusa_heads(tmp_path, width=96 if heads == "wider" else WIDTH)
    path = tmp_path / "medusa_lm_head.safetensors"
    if heads == "pickled":
        path.rename(path.with_suffix(".pt"))
    elif heads == "cut short":
        path.write_bytes(path.read_bytes()[:-100])
    folder = heads and str(model if heads == "a model" else tmp_path)
    with pytest.raises(InvalidJob, match=re.escape(message)):
        builtin.inspect(make_setup(model, medusa_heads=folder, **{"speculation": "auto"} | settings))
