"""An engine folder under an `ExecutorConfig`. A rank's file is the checkpoint's tensors and config, in safetensors."""

import functools
import json
from collections import Counter
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import load_file

from tensorrt_llm._simulation.llama import Llama
from tensorrt_llm._simulation.samplers import cpp_decoder
from tensorrt_llm._simulation.scheduler import Engine, Scheduler
from tensorrt_llm._simulation.world import announce, check, mpi, receive

# Paths, depth, and the most nodes with children in one layer, of the tree that Eagle takes when it is given none.
DEFAULT_EAGLE_TREE = (63, 4, 10)


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def world_size(folder):
    mapping = read_config(folder)["pretrained_config"]["mapping"]
    return mapping["tp_size"] * mapping.get("pp_size", 1) * mapping.get("cp_size", 1)


def load_engine(folder, config, comm):
    network, build = (read_config(folder)[key] for key in ("pretrained_config", "build_config"))
    plugins = build["plugin_config"]
    _check_devices(config.parallel_config, world_size(folder), comm, network["mapping"]["gpus_per_node"])
    max_draft_len = (network if build["speculative_decoding_mode"] == 4 else build)["max_draft_len"]
    _check_speculation(config.decoding_config, network, build["speculative_decoding_mode"], max_draft_len)
    batch_size = config.max_batch_size or build["max_batch_size"]
    check(batch_size <= build["max_batch_size"], "Runtime configured max batch size must not exceed engine max")
    check(config.max_beam_width <= build["max_beam_width"], "Runtime configured max beam width must not exceed engine")
    chunks = config.enable_chunked_context and plugins["use_paged_context_fmha"]
    if chunks:
        max_input_len = build["max_seq_len"] - 1
    elif plugins["context_fmha"] and plugins["remove_input_padding"]:
        max_input_len = min(build["max_seq_len"] - 1, build["max_num_tokens"], config.max_num_tokens or 2**31)
    else:
        max_input_len = build["max_input_len"]
    path = Path(folder) / f"rank{comm.rank if comm else 0}.engine"
    with safe_open(path, "numpy") as file:
        model = Llama(json.loads(file.metadata()["config"]), load_file(path), comm)
    can_reuse = plugins["use_paged_context_fmha"] and not build["gather_context_logits"]
    return Engine(
        model,
        functools.partial(cpp_decoder, normalize_log_probs=config.normalize_log_probs),
        max_num_sequences=batch_size * network["mapping"]["pp_size"],
        max_beam_width=config.max_beam_width,
        max_input_len=max_input_len,
        max_seq_len=build["max_seq_len"],
        reuses_blocks=config.kv_cache_config.enable_block_reuse and can_reuse,
        kv_tokens=config.kv_cache_config.max_tokens,
        guided_decoding_config=config.guided_decoding_config,
        tokens_per_block=plugins["tokens_per_block"],
        max_draft_len=max_draft_len,
        evicts=config.scheduler_config.capacity_scheduler_policy.name == "MAX_UTILIZATION",
        chunks=chunks,
    )


def _check_devices(parallel, size, comm, gpus_per_node):
    check(
        (comm.size if comm else 1) == size,
        "With communicationMode kLEADER, MPI worldSize is expected to be equal to tp*pp*cp",
    )
    if parallel and parallel.device_ids:
        ids = parallel.device_ids
        check(len(set(ids)) == len(ids) and max(ids) < gpus_per_node, "Device ids must be unique and below gpusPerNode")
        num_nodes = parallel.num_nodes or 1  # the test cluster's nodes share one host name
        check(len(ids) * num_nodes == size, "When specifying deviceIds, deviceIds * numNodes must be equal to tp*pp*cp")


def _check_speculation(decoding, network, mode, max_draft_len):
    """Settings for a mode other than the engine's are dropped."""
    if decoding and mode == 4 and (choices := decoding.medusa_choices):
        check(len(choices) <= max_draft_len, "numChoices <= getMaxDecodingDraftTokens()")
        check(max(map(len, choices)) <= network["num_medusa_heads"], "Medusa choices require more Medusa heads")
    if decoding and mode == 8 and (lookahead := decoding.lookahead_decoding_config):
        needed = lookahead.calculate_speculative_resource()[2]
        check(needed <= max_draft_len, "maxDraftTokens <= mModelConfig.getMaxDecodingDraftTokens()")
    if mode == 32:
        _check_eagle(decoding and decoding.eagle_config, network, max_draft_len)


def _check_eagle(eagle, network, max_draft_len):
    """Upstream checks a fixed tree later, and then fails every forward pass."""
    max_parents = network["max_non_leaves_per_layer"]
    if eagle and eagle.use_dynamic_tree:
        check(0 < (eagle.dynamic_tree_max_topK or 0) <= min(max_parents, max_draft_len), "dynamicTreeMaxTopK")
        return
    size, depth, num_parents = DEFAULT_EAGLE_TREE
    if choices := eagle and eagle.eagle_choices:
        layers = Counter(map(len, {tuple(choice[:-1]) for choice in choices}))
        size, depth, num_parents = len(choices), len(layers), max(layers.values())
    check(size <= max_draft_len, "numChoices <= getMaxDecodingDraftTokens()")
    check(depth == network["num_eagle_layers"], "EAGLE-1 requires Eagle-tree depth being equal to the EAGLE layers")
    check(num_parents <= max_parents, "Choices tree has more non leaf nodes at a level than are allowed")


def serve_orchestrator():
    """The body of executorWorker."""
    parent, comm = mpi().Comm.Get_parent(), mpi().COMM_WORLD
    check(parent != mpi().COMM_NULL, "TRT-LLM worker has no parent!")
    try:
        engine = load_engine(*parent.bcast(None, root=0), comm)
    except Exception as error:
        print(error, flush=True)
        comm.Abort(1)
    announce("executorWorker", comm.rank)
    parent.Barrier()

    def inbox():
        while parent.iprobe(0):
            yield receive(parent, 0)

    if comm.rank:
        engine.model.follow()
    else:
        Scheduler(engine, inbox, lambda *message: parent.send(message, 0)).run()
    parent.Disconnect()
