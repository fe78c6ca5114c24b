"""The bindings' configuration objects. `api` is the module `tensorrt_llm.bindings.executor`.

All goes by keyword and into constructors: positions move between releases, and a misspelt attribute is accepted.
"""

from typing import Any

from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup
from tokenmill.executors.tensorrt_llm.engine_api.engine_folder import BuiltEngine, Speculation
from tokenmill.executors.tensorrt_llm.engine_api.settings import Settings, find_executor_worker
from tokenmill.job.engine import Eagle, Engine, Paths


def executor_config(api: Any, setup: Setup, built: BuiltEngine, settings: Settings) -> Any:
    engine = setup.engine
    policy = getattr(api.CapacitySchedulerPolicy, (engine.scheduler_policy or "guaranteed_no_evict").upper())
    knobs = api.ExtendedRuntimePerfKnobConfig(multi_block_mode=engine.multi_block_mode is not False)
    if engine.cuda_graphs:  # the constructor has no arguments for these
        knobs.cuda_graph_mode = True
        knobs.cuda_graph_cache_size = min(settings.limits.max_batch_size, 128)
    return api.ExecutorConfig(
        max_beam_width=setup.sampling.beam_width,
        max_batch_size=engine.max_batch_size,
        max_num_tokens=engine.max_batch_tokens,
        enable_chunked_context=settings.chunked_prefill,
        normalize_log_probs=False,  # or they are relative to the top k, and 0 when greedy
        recv_poll_period_ms=1,  # or an orchestrator's receiving threads each spin on a core
        scheduler_config=api.SchedulerConfig(capacity_scheduler_policy=policy),
        kv_cache_config=api.KvCacheConfig(
            enable_block_reuse=settings.prefix_reuse,
            max_tokens=engine.kv_tokens,
            free_gpu_memory_fraction=engine.kv_fraction,
        ),
        extended_runtime_perf_knob_config=knobs,
        parallel_config=_parallel_config(api, setup, built, settings),
        decoding_config=_decoding_config(api, engine, built),
        guided_decoding_config=_guided_decoding_config(api, setup),
    )


def _parallel_config(api: Any, setup: Setup, built: BuiltEngine, settings: Settings) -> Any:
    gpus_per_node = built.world_size // setup.num_nodes
    if gpus_per_node > built.gpus_per_node:
        raise InvalidJob(
            f"the engine was built for {built.gpus_per_node} GPUs a node, and would get {gpus_per_node}. "
            f"Give it fewer on more nodes, or convert its checkpoint again for {gpus_per_node}"
        )
    # Only this replica's GPUs are visible. Left to count the nodes itself, TensorRT-LLM goes by host names.
    arguments: dict[str, Any] = {"device_ids": list(range(gpus_per_node))}
    if setup.num_nodes > 1:
        arguments["num_nodes"] = setup.num_nodes
    if settings.mode == "leader":
        return api.ParallelConfig(communication_mode=api.CommunicationMode.LEADER, **arguments)
    worker = str(find_executor_worker(setup.engine))
    orchestrator = api.OrchestratorConfig(is_orchestrator=True, worker_executable_path=worker)
    return api.ParallelConfig(
        communication_mode=api.CommunicationMode.ORCHESTRATOR, orchestrator_config=orchestrator, **arguments
    )


def _decoding_config(api: Any, engine: Engine, built: BuiltEngine) -> Any:
    if engine.medusa_choices:
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Medusa(), medusa_choices=_lists(engine.medusa_choices))
    if lookahead := engine.lookahead:
        sizes = api.LookaheadDecodingConfig(
            max_window_size=lookahead.window_size,
            max_ngram_size=lookahead.ngram_size,
            max_verification_set_size=lookahead.verification_set_size,
        )
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Lookahead(), lookahead_decoding_config=sizes)
    if built.speculation is Speculation.EAGLE:
        eagle = engine.eagle or Eagle()
        tree = api.EagleConfig(
            eagle_choices=eagle.choices and _lists(eagle.choices),
            use_dynamic_tree=eagle.dynamic_top_k is not None,
            dynamic_tree_max_topK=eagle.dynamic_top_k,
        )
        return api.DecodingConfig(decoding_mode=api.DecodingMode.Eagle(), eagle_config=tree)
    return None


def _guided_decoding_config(api: Any, setup: Setup) -> Any:
    if not setup.sampling.is_constrained:
        return None
    tokenizer = load_tokenizer(setup.model).backend
    vocabulary = tokenizer.get_vocab()
    return api.GuidedDecodingConfig(
        backend=api.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR,
        encoded_vocab=[tokenizer.id_to_token(token) or "" for token in range(max(vocabulary.values()) + 1)],
        tokenizer_str=tokenizer.to_str(),
        stop_token_ids=list(setup.model.eos_ids),
    )


def _lists(paths: Paths) -> list[list[int]]:
    return [list(path) for path in paths]
