"""Trains small Medusa heads on a model's own answers, for tests and timing.

    python benchmarks/train_medusa_heads.py gsm8k.jsonl heads --field question

Each head is one residual block, and shares the model's product with the vocabulary. A tenth of the tokens is held out.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from speculation import SMOLLM, encode, generate

from tokenmill.checkpoint.locate import locate_model
from tokenmill.job.engine import Engine

BATCH_TOKENS, LEARNING_RATE, NO_TARGET = 512, 2e-3, -100


@torch.no_grad()
def examples(network, prompts, answers, num_heads):
    """The hidden states that gave the answers' tokens, and for each the tokens after its own."""
    states, targets = [], []
    for first in range(0, len(prompts), 32):
        pairs = list(zip(prompts[first : first + 32], answers[first : first + 32], strict=True))
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt + answer) for prompt, answer in pairs], True)
        for hidden, (prompt, answer) in zip(network.base_model(ids.to(network.device))[0], pairs, strict=True):
            states.append(hidden[len(prompt) - 1 :][: len(answer)])
            targets.append(torch.tensor(answer[1:] + [NO_TARGET] * num_heads).unfold(0, num_heads, 1))
    return torch.cat(states).float(), torch.cat(targets).to(network.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON Lines")
    parser.add_argument("out", type=Path)
    parser.add_argument("--field", default="question")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rows", type=slice_of, default=slice(None), metavar="FIRST:END")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--heads", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine(model=arguments.model, backend="builtin", speculation="none", kv_tokens=2**18)
    lines = arguments.questions.read_text(encoding="utf-8").splitlines()[arguments.rows]
    prompts = encode(arguments.model, [json.loads(line)[arguments.field] for line in lines])
    answers, _ = generate(engine, {"max_tokens": arguments.max_tokens}, prompts)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    network = transformers.AutoModelForCausalLM.from_pretrained(locate_model(engine).folder, dtype=dtype).to(device)
    states, targets = examples(network.requires_grad_(False), prompts, answers, arguments.heads)

    width, num_trained = states.shape[1], len(states) * 9 // 10
    blocks = torch.nn.ModuleList(torch.nn.Linear(width, width, device=device) for _ in range(arguments.heads))
    for parameter in blocks.parameters():  # so that each head starts as the model's own
        torch.nn.init.zeros_(parameter)

    def logits(hidden):
        return network.lm_head(torch.stack([hidden + F.silu(block(hidden)) for block in blocks], 1).to(dtype))

    torch.manual_seed(0)
    size = min(BATCH_TOKENS, num_trained // 16 + 1)
    batches = [batch for _ in range(arguments.epochs) for batch in torch.randperm(num_trained).to(device).split(size)]
    optimizer = torch.optim.AdamW(blocks.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(logits(states[batch]).flatten(0, 1).float(), targets[batch].flatten()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        guesses = torch.cat([logits(some).argmax(2) for some in states[num_trained:].split(BATCH_TOKENS)])
    accuracies = (guesses == targets[num_trained:]).sum(0) / (targets[num_trained:] != NO_TARGET).sum(0)
    print(f"{num_trained:,} tokens; right on held-out ones:", *(f"{accuracy:.0%}" for accuracy in accuracies.tolist()))

    arguments.out.mkdir(parents=True, exist_ok=True)
    tensors = {name.replace(".", ".0.linear."): value.cpu() for name, value in blocks.state_dict().items()}
    save_file(tensors, arguments.out / "medusa_lm_head.safetensors")
    config = {"medusa_num_heads": arguments.heads, "medusa_num_layers": 1, "base_model_name_or_path": arguments.model}
    (arguments.out / "config.json").write_text(json.dumps(config, indent=2))


def slice_of(text):
    return slice(*(int(bound) if bound else None for bound in text.split(":")))


if __name__ == "__main__":
    main()
