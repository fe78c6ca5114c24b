"""Chooses the network for a checkpoint, and its precision."""

from dataclasses import replace

import torch

from tokenmill.checkpoint.adapter import cannot_merge
from tokenmill.errors import InvalidJob
from tokenmill.executors.builtin.models.adapter import Adapter
from tokenmill.executors.builtin.models.architectures import describe, has_description, read_config
from tokenmill.executors.builtin.models.decoder import Decoder
from tokenmill.executors.builtin.models.drafting import draft_source, medusa_tree
from tokenmill.executors.builtin.models.loader import Loader
from tokenmill.executors.builtin.models.medusa import MedusaHeads
from tokenmill.executors.builtin.models.mtp import MtpHead
from tokenmill.executors.builtin.models.network import DraftHeads, Network
from tokenmill.executors.builtin.models.precision import dtype_name, precision_of
from tokenmill.executors.builtin.models.shard import Shard
from tokenmill.executors.builtin.models.weights import EMBEDDINGS, HEAD, CheckpointWeights, RandomWeights, Weights
from tokenmill.executors.protocol import Setup

# Random layers make a sequence's tokens more and more alike, and so send them to the same few experts. Embeddings this
# large outweigh that, and tokens are routed at least as widely as in a real model.
_ROUTED_EMBEDDING_SPREAD = 8.0


def load_model(setup: Setup, shard: Shard) -> tuple[Network, DraftHeads | None]:
    model, loader = _load_network(setup, shard)
    if draft_source(setup.engine) == "mtp":
        assert isinstance(model, Decoder) and loader is not None
        return model, MtpHead(model, loader)
    if draft_source(setup.engine) == "medusa" and (folder := setup.model.medusa_folder):
        return model, MedusaHeads(folder, medusa_tree(setup).for_cache(model.cache_needs), model, shard)
    return model, None


def _load_network(setup: Setup, shard: Shard) -> tuple[Network, Loader | None]:
    engine, folder, device = setup.engine, setup.model.folder, shard.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    dtype = getattr(torch, dtype_name(setup.model_copy(update={"gpu_capability": capability})))
    precision = precision_of(setup)
    if capability and precision.uses_fp8 and capability < (8, 9):
        raise InvalidJob(f"FP8 needs an Ada, Hopper or newer GPU, and this is a {torch.cuda.get_device_name(device)}")
    adapter = Adapter(setup.model.adapter_folder) if setup.model.adapter_folder else None
    if not has_description(setup.model.config):
        from tokenmill.executors.builtin.models.transformers_model import TransformersModel, load_network, merge_adapter

        network = load_network(read_config(folder), None if engine.weights == "random" else folder, dtype, device)
        if adapter:
            merge_adapter(network, adapter)
        return TransformersModel(network), None

    model = describe(folder)
    if adapter and model.is_tied and adapter.names & {HEAD, EMBEDDINGS}:
        raise cannot_merge("it changes the head or the embeddings, which this model ties")
    weights: Weights
    if engine.weights == "checkpoint":
        weights = CheckpointWeights(folder, device, precision.block, adapter)
        model = replace(model, is_tied=model.is_tied and not weights.has_own_head())
    elif model.sparsity > 1 and not model.is_tied:
        weights = RandomWeights(device, model.norm_offset, _ROUTED_EMBEDDING_SPREAD)
    else:
        weights = RandomWeights(device, model.norm_offset)
    loader = Loader(model, weights, shard, dtype, precision, engine.expert_parallel)
    decoder = Decoder(loader)
    if isinstance(weights, CheckpointWeights):
        weights.refuse_unused(len(model.layers))
    return decoder, loader
