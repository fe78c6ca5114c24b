"""Times `tokenmill run` and transformers' `generate` on GSM8K questions: SmolLM2-135M-Instruct, float32, on the CPU.

python benchmarks/cpu_workloads.py test.jsonl     # from github.com/openai/grade-school-math
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

import tokenmill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64


def build_prompts(problems, num_shots):
    shots = "".join(
        f"Question: {problem['question']}\nAnswer: {problem['answer']}\n\n" for problem in problems[:num_shots]
    )
    return [f"{shots}Question: {problem['question']}\nAnswer:" for problem in problems[8:72]]


def time_transformers(tokenizer, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    started = time.perf_counter()
    model.generate(**batch, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return len(prompts) * NEW_TOKENS / (time.perf_counter() - started)


def time_tokenmill(tokenizer, prompts):
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"input_ids": tokenizer(prompts).input_ids}), f"{folder}/prompts.parquet")
        stats = tokenmill.run(
            {
                "input": {"path": f"{folder}/prompts.parquet"},
                "output": {"path": f"{folder}/out"},
                "engine": {"model": MODEL, "device": "cpu"},
                "sampling": {"max_tokens": NEW_TOKENS, "ignore_eos": True},
            }
        )
    return stats["output_tokens_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    problems = [json.loads(line) for line in parser.parse_args().problems.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    baseline = time_transformers(tokenizer, build_prompts(problems, 0))
    print(f"transformers, 0-shot {baseline:6.0f} tokens/s")
    for num_shots in (0, 4):
        rate = time_tokenmill(tokenizer, build_prompts(problems, num_shots))
        print(f"tokenmill, {num_shots}-shot    {rate:6.0f} tokens/s, {rate / baseline:.2f} times")


if __name__ == "__main__":
    main()
