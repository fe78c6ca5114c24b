"""A strict stand-in for TensorRT-LLM, for tests only. It needs no GPU.

It has upstream's names, signatures, checks and traps, and is stricter in one way: an unknown attribute is an error.
An argument that it does not model takes only its default. Tokens come from a real Llama checkpoint, run in NumPy. The
ranks of a sharded engine each hold a part of the output head, so no step is taken without all of them.
`_simulation` is the machinery and has no counterpart upstream. Its `releases.py` says how the releases differ, and
`support/tensorrt.py` gives each the files that it is told by.

It follows these files of NVIDIA/TensorRT-LLM and its forks. None was read at a release's own tag. The finished stand-in
and the adapters were checked again, independently, against the parts that they use of those marked *.

The bindings, under cpp/tensorrt_llm/:
    9a037a69f2c37745bfff45711aca867feba3fee0 (yihwang-nv, 1.2 in development):
        nanobind/executor/{bindings,executorConfig,request}.cpp*, executor/{executorImpl,jsonSerialization}.cpp*,
        executor/{decoding,guidedDecoding,kvCache,sampling}Config.cpp*, executor/guidedDecodingParams.cpp*,
        batch_manager/{llmRequest.cpp,trtGptModel.h,trtGptModelInflightBatching.cpp}*,
        batch_manager/{createNewDecoderRequests,guidedDecoder,makeDecodingBatchInputOutput}.cpp*,
        runtime/{eagleBuffers,gptJsonConfig,utils/speculativeChoicesUtils}.cpp*,
        layers/{penalty,sampling,topKSampling,topPSampling}Layer.cpp*, kernels/{penaltyKernels,decodingCommon}.cu*,
        kernels/samplingTopKKernels.{h,cu}*, kernels/{samplingTopPKernels,stopCriteriaKernels,banBadWords}.cu*,
        ../include/tensorrt_llm/{batch_manager/llmRequest,runtime/eagleModule,runtime/samplingConfig}.h*
    008b2b8d23af95e4e19fa6f354f9c5f6349b2bfc: nanobind/executor/executor.cpp*
    78f5c2936b7bdaa56859075a3f2fcc5a63952134 (0.13): kernels/beamSearchKernels/beamSearchKernelsTemplate.h

`LLM` in 1.2 and the first candidates for 1.3, under tensorrt_llm/:
    f59aed070dabff4761d70e47c90fd761776c1bac: executor/result.py*, sampling_params.py
    c741482890170468a47cb31234c686f7d457623c: executor/base_worker.py*
    7b437aaa73bf5a44b1102aee5c631074da763b8f: llmapi/llm.py*
    ed53795b33fc139493f762a1c6c53f691cf52d38: executor/executor.py
    cc4777e94ddab84b0e2676f1dbcc91b86060329f: llmapi/mpi_session.py
    89fd9b74ab7ae753b4c6b3db25a400dca7ea54a0: _tensorrt_engine/__init__.py
    021821a8dd30e8dee333c76dc1b84164ad8ca556: llmapi/__init__.py*
    2772171155124f2bedc77b099a60a7819e4a57f2: _torch/pyexecutor/guided_decoder.py*
    e6a04aa8a87eda958a480bd84d69ca2507547ca8 (codego7250): _torch/pyexecutor/sampler.py*
    1684c52d72748cb300a7ab09d75f8745bfc27577 (codego7250): _torch/pyexecutor/llm_request.py*
    c687d231b309d9a7718e5cb7fade8dbf1241055b (codego7250): llmapi/llm_args.py*
    b9a157100cf53045c6971732a7dfbfa335f098d2 (codego7250): executor/proxy.py*
    454f51310bcb75b2c25b48094a527ac9bb578eb8 (codego7250): executor/worker.py*

`LLM` in the last candidates for 1.3 and in 1.4, under tensorrt_llm/:
    1f064c467a211b4168555ca06bb9b801c64eae20: executor/params/sampling.py*
    cd36ff8baeabcfe7aea89cc67d6f4fc34334a553 (pranav-nvidia): llmapi/llm.py*
    ac575f3f2d5cb52ca458a7128e0ca98eebd257da (xguannv): executor/result.py*
    003f48e378dd7abb83d99f146083ab2406331fd9: _torch/pyexecutor/model_loader.py*
    159b541eb7a847f402f2ef648a96fefb7d88fb9f: _torch/pyexecutor/sampler/sampler.py*
    2341856e12b8ac27d0b2e0c7d2e5befb60b09f2e: _torch/pyexecutor/sampler/logprobs.py*
    df56c06ada0171ff742360da61ecf7cb7ccc44a1: _torch/pyexecutor/sampler/penalties.py*
    0a1f13c06330bce38b337b79c57eebecbcdb4447: _torch/pyexecutor/sampler/token_ban.py*
    e70564a7876d1f12274b27c811695ced9676f1fe: _torch/pyexecutor/sampler/seed_manager.py, with a seed for each batch
    093306ef155f2fedf0bf137879bd7d3fb83692db: the same, with a seed for each row; taken for 1.4, which may be too early
    04086c68a7483b7f51a57486a6fd2c62e1bfafb1: ../docs/source/features/sampling.md*

Also 0018c57fb1617d60ca061cef760f7e5b9f40791f: tests/unittest/api_stability/references/llm.yaml, and copies whose
commits are not known of llmapi/tokenizer.py* and of trtllm-llmapi-launch and its manual. Pull requests tell when the
PyTorch sampler gained logprobs_mode (9675), bad words (16052), penalties (16485), beams (16620) and seeds (17172,
17599), when the C++ one went (18232), and of the event loop (8260) and usage reports (12384).
"""

from tensorrt_llm._simulation.world import join_world
from tensorrt_llm.llmapi import LLM, SamplingParams
from tensorrt_llm.version import __version__

__all__ = ["LLM", "SamplingParams", "__version__"]

join_world()
