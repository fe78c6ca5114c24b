"""The baseline: transformers' own `generate`, in batches of like length that are as large as memory allows.

python -m tokenmill.tools.bench.plain_generate TASK.json RESULT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

PromptAndLengths = tuple[list[int], list[int]]

_MOST_SEQUENCES = 1024
_KV_SHARE = 0.6  # the rest is for the activations of the prompts
_MOST_TOKENS_ON_CPU = 65_536  # a host that runs out of memory kills, where a GPU raises


def load_model(folder: str, engine: dict[str, Any]) -> Any:
    on_gpu = engine["device"] != "cpu" and torch.cuda.is_available()
    dtype = (
        getattr(torch, engine["dtype"]) if engine["dtype"] != "auto" else torch.bfloat16 if on_gpu else torch.float32
    )
    options = {"dtype": dtype, "trust_remote_code": engine["trust_remote_code"]}
    device = torch.device("cuda" if on_gpu else "cpu")
    if engine["weights"] == "random":
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=engine["trust_remote_code"])
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, **options).to(device)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # no EOS, and none of the model's sampling
    return model.eval()


def padded_lengths(batch: list[PromptAndLengths]) -> tuple[int, int]:
    return max(len(ids) for ids, _ in batch), max(max(lengths) for _, lengths in batch)


def generate(model: Any, batch: list[PromptAndLengths], options: dict[str, Any]) -> float:
    """The seconds that it took."""
    began = time.perf_counter()
    width, length = padded_lengths(batch)
    ids = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in batch], device=model.device)
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in batch], device=model.device)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=length, **options).cpu()
    assert output.shape[1] == width + length
    return time.perf_counter() - began


def room_in_tokens(model: Any) -> int:
    """A first guess. A batch that outgrows the GPU near its end has wasted minutes."""
    if model.device.type == "cpu":
        return _MOST_TOKENS_ON_CPU
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bytes_per_token = 2 * config.num_hidden_layers * heads * width * model.dtype.itemsize
    return int(_KV_SHARE * torch.cuda.mem_get_info()[0] / bytes_per_token)


def count_fitting(requests: list[PromptAndLengths], room: int, beams: int) -> int:
    """How many of the first requests make a batch, padded to their longest prompt and answer. At least one."""
    width = length = 0
    for count, (ids, lengths) in enumerate(requests, 1):
        width, length = max(width, len(ids)), max(length, *lengths)
        if count * beams > _MOST_SEQUENCES or count * beams * (width + length) > room:
            return max(1, count - 1)
    return len(requests)


def time_requests(model: Any, requests: list[PromptAndLengths], options: dict[str, Any]) -> dict[str, Any]:
    """Batches that ran out of memory are not on the clock."""
    beams, room = options["num_beams"], room_in_tokens(model)
    if beams == 1:
        requests = [(ids, [length]) for ids, lengths in requests for length in lengths]
    waiting = sorted(requests, key=lambda request: len(request[0]), reverse=True)
    generate(model, [(ids[:16], [4]) for ids, _ in waiting[: count_fitting(waiting, room, beams)]], options)

    seconds, largest = 0.0, 0
    while waiting:
        batch = waiting[: count_fitting(waiting, room, beams)]
        try:
            seconds += generate(model, batch, options)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            room = len(batch) * beams * sum(padded_lengths(batch)) * 3 // 4
        else:
            waiting, largest = waiting[len(batch) :], max(largest, len(batch))
    output_tokens = sum(sum(lengths) for _, lengths in requests)
    details = {"batch_size": largest, "dtype": str(model.dtype).removeprefix("torch.")}
    return {"output_tokens": output_tokens, "generation_seconds": seconds, **details}


if __name__ == "__main__":
    task = json.loads(Path(sys.argv[1]).read_bytes())
    result = time_requests(load_model(task["folder"], task["engine"]), task["requests"], task["options"])
    Path(sys.argv[2]).write_text(json.dumps(result))
