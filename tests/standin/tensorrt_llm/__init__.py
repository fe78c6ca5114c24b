"""A strict stand-in for TensorRT-LLM, for tests only. It needs no GPU.

It has upstream's names, signatures, checks and traps, and is stricter in one way: an unknown attribute is an error.
An argument that it does not model takes only its default. Tokens come from a real Llama checkpoint, run in NumPy. The
ranks of a sharded engine each hold a part of the output head, so no step is taken without all of them. It acts as
release 1.2 or 1.3, whichever `version.py` names. `_simulation` is the machinery and has no counterpart upstream.

Written from these files of NVIDIA/TensorRT-LLM and its forks:

9a037a69f2c37745bfff45711aca867feba3fee0 (yihwang-nv, 1.2 in development), under cpp/tensorrt_llm/:
    nanobind/executor/{executorConfig,request}.cpp, executor/{executorImpl,jsonSerialization}.cpp,
    batch_manager/{llmRequest,trtGptModelInflightBatching,guidedDecoder}.cpp, batch_manager/trtGptModel.h,
    layers/topKSamplingLayer.cpp, kernels/{penaltyKernels,decodingCommon}.cu
78f5c2936b7bdaa56859075a3f2fcc5a63952134 (0.13): kernels/{samplingTopKKernels,stopCriteriaKernels}.cu,
    kernels/beamSearchKernels/beamSearchKernelsTemplate.h, runtime/medusaModule.cpp
f59aed070dabff4761d70e47c90fd761776c1bac (1.2 in development): sampling_params.py, executor/result.py
ed53795b33fc139493f762a1c6c53f691cf52d38: executor/executor.py
cc4777e94ddab84b0e2676f1dbcc91b86060329f: llmapi/mpi_session.py
020c89e64e49f24102f1b62be96a1a68283cdf7a and a451bf93888ef588251268516ac6cd4be0a124c5 (Ataraksia):
    llmapi/trtllm-llmapi-launch
021821a8dd30e8dee333c76dc1b84164ad8ca556: llmapi/__init__.py
0018c57fb1617d60ca061cef760f7e5b9f40791f: tests/unittest/api_stability/references/llm.yaml
1f064c467a211b4168555ca06bb9b801c64eae20 (1.3 in development): executor/params/sampling.py
04086c68a7483b7f51a57486a6fd2c62e1bfafb1 (after the C++ sampler went): docs/source/features/sampling.md

Also read, in copies from 1.2 and 1.3 whose commits are not known: llmapi/{llm,llm_args,tokenizer}.py,
executor/{base_worker,proxy}.py, _torch/pyexecutor/sampler.py, executor/decodingConfig.cpp and
nanobind/executor/executor.cpp.

Pull requests 16485 and 17172 tell when the PyTorch sampler gained penalties and seeds, and 8260 of the event loop.
"""

from tensorrt_llm._simulation.world import join_world
from tensorrt_llm.llmapi import LLM, SamplingParams
from tensorrt_llm.version import __version__

__all__ = ["LLM", "SamplingParams", "__version__"]

join_world()
