"""The workers behind an `LLM`."""

import json
import os
from multiprocessing.connection import Listener
from pathlib import Path

from tensorrt_llm._simulation import samplers
from tensorrt_llm._simulation.llama import Llama, read_checkpoint
from tensorrt_llm._simulation.releases import RELEASE
from tensorrt_llm._simulation.scheduler import Engine, Scheduler
from tensorrt_llm._simulation.world import announce, receive, world
from tensorrt_llm.bindings.configs import GuidedDecodingConfig


def uses_cpp_sampler(args):
    return RELEASE.has_cpp_sampler and args.sampler_type == "TRTLLMSampler"


def leader_address():
    return os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"].removeprefix("ipc://")


def _reuses_blocks(cache, config):
    if "hybrid_override_pattern" not in config:
        return cache.enable_block_reuse
    if RELEASE.has_model_defaults and "enable_block_reuse" not in cache.model_fields_set:
        return False
    assert not cache.enable_block_reuse, "mamba hybrid cache requires block reuse to be disabled in KV cache config"
    return False


def load_checkpoint(args, comm=None):
    if RELEASE.misplaces_workers and os.environ.get("TLLM_NUMA_AWARE_WORKER_AFFINITY") != "0":
        raise NotImplementedError("upstream would bind this worker to the cores of the host's GPU 0")
    config, weights = read_checkpoint(args.model)
    sampler = samplers.torch_sampler
    if RELEASE.has_cpp_sampler:
        sampler = samplers.cpp_decoder if uses_cpp_sampler(args) else samplers.early_torch_sampler
    guided = None
    if args.guided_decoding_backend:
        folder = Path(args.tokenizer or args.model)
        text = (folder / "tokenizer.json").read_text()
        vocabulary = json.loads(text)["model"]["vocab"]
        eos = vocabulary[json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]]  # not the request's
        backend = GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR
        guided = GuidedDecodingConfig(backend, sorted(vocabulary, key=vocabulary.get), text, [eos])
    context = args.max_seq_len or config["max_position_embeddings"]
    return Engine(
        Llama(config, weights, comm),
        sampler,
        max_num_sequences=args.max_batch_size or 2048,
        max_beam_width=args.max_beam_width or 1,
        max_input_len=context - 1,
        max_seq_len=context,
        reuses_blocks=_reuses_blocks(args.kv_cache_config, config),
        kv_tokens=args.kv_cache_config.max_tokens,
        guided_decoding_config=guided,
        max_draft_len=args.speculative_config.max_draft_len if args.speculative_config else 0,
        has_torch_sampler=sampler is not samplers.cpp_decoder,
        evicts=args.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION",
        is_llm=True,
        stream_interval=args.stream_interval,
    )


def serve():
    """What trtllm-llmapi-launch runs in each process."""
    comm = world()
    if comm.rank:
        engine = load_checkpoint(receive(comm, 0), comm)
        announce("llm-worker", comm.rank)
        return engine.model.follow()
    with Listener(leader_address(), "AF_UNIX") as listener:
        proxy = listener.accept()
    args = proxy.recv()
    for rank in range(1, comm.size):
        comm.send(args, rank)
    engine = load_checkpoint(args, comm)
    announce("llm-worker", 0)
    proxy.send("ready")

    def inbox():
        while proxy.poll():
            yield proxy.recv()

    Scheduler(engine, inbox, lambda *message: proxy.send(message)).run()
