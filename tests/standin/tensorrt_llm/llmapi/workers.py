"""The workers behind an `LLM`."""

import json
import os
from multiprocessing.connection import Listener
from pathlib import Path

from tensorrt_llm._simulation import samplers
from tensorrt_llm._simulation.llama import Llama, read_checkpoint
from tensorrt_llm._simulation.scheduler import Engine, Scheduler
from tensorrt_llm._simulation.world import IS_1_3, announce, receive, world
from tensorrt_llm.bindings.configs import GuidedDecodingConfig


def load_checkpoint(args, comm=None):
    config, weights = read_checkpoint(args.model)
    sampler = samplers.torch_sampler_1_3
    if not IS_1_3:
        sampler = samplers.cpp_decoder if args.sampler_type == "TRTLLMSampler" else samplers.torch_sampler_1_2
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
        reuses_blocks=args.kv_cache_config.enable_block_reuse,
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
    with Listener(os.environ["TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"], "AF_UNIX") as listener:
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
