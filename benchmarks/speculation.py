"""Times speculation beside plain decoding, on real weights and real text.

    python benchmarks/speculation.py gsm8k.jsonl correct samples --model HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/speculation.py gsm8k.jsonl answers --ways none auto medusa --medusa-heads heads

correct: the model corrects passages in which one long word in 20 has two letters swapped, greedily.
rewrite: it rewrites them in simpler words, at temperature 0.6.
samples: 16 answers to each question, at temperature 0.8.
answers: one greedy answer to each question.

The passages are GSM8K's worked problems and the prose of Python's language reference, each used once. They make
a job of seconds, so give more prose with --text.
"""

import argparse
import contextlib
import gc
import json
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors import builtin
from tokenmill.executors.batches import REQUESTS
from tokenmill.executors.protocol import Setup
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE_CHARACTERS = 1000
SAMPLING = {
    "correct": {"max_tokens": 320},
    "rewrite": {"max_tokens": 320, "temperature": 0.6},
    "samples": {"max_tokens": 256, "temperature": 0.8, "n": 16},
    "answers": {"max_tokens": 256},
}


def default_text(problems):
    worked = [f"{each['question']} {re.sub('<<.*?>>|####.*', '', each['answer'])}" for each in problems]
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n") if part[:1].isalpha())
    return " ".join([*worked, *paragraphs])


def questions_of(workload, problems, text=None):
    if workload in ("samples", "answers"):
        return [problem["question"] for problem in problems]
    passages = textwrap.wrap(" ".join((text or default_text(problems)).split()), PASSAGE_CHARACTERS)
    noise = random.Random(0)
    noise.shuffle(passages)
    if workload == "rewrite":
        return [f"Rewrite this text in simpler words.\n\n{passage}" for passage in passages]

    def misspell(word):
        return word[1] + word[3] + word[2] if noise.random() < 0.05 else word[0]

    task = "Correct the spelling mistakes in this text. Write the whole corrected text and nothing else.\n\n"
    return [task + re.sub(r"\b([a-z]{3})([a-z])([a-z])", misspell, passage) for passage in passages]


def encode(model, questions):
    tokenizer = load_tokenizer(locate_model(Engine(model=model)))
    chats = [tokenizer.render_chat([{"role": "user", "content": question}]) for question in questions]
    return tokenizer.encode(chats, is_chat=True)


def generate(engine, sampling, prompts):
    """On the executor alone, in this process: the answers, and figures named as in stats.json."""
    setup = Setup(engine=engine, sampling=Sampling(**sampling), model=locate_model(engine))
    requests = [{"row": row, "input_ids": ids, "max_tokens": sampling["max_tokens"]} for row, ids in enumerate(prompts)]
    gc.collect()  # the last engine's weights
    with contextlib.closing(builtin.load(setup)) as executor:
        started, batches, num_lines = time.perf_counter(), [], 0
        executor.submit(pa.RecordBatch.from_pylist(requests, schema=REQUESTS))
        while num_lines < len(prompts) * setup.sampling.num_samples:
            batches.append(completions := executor.poll(1))
            assert completions["error"].null_count == len(completions), completions["error"]
            num_lines += len(completions)
        seconds, stats = time.perf_counter() - started, executor.stats()
    answers = pa.Table.from_batches(batches).sort_by("row")["output_ids"].to_pylist()
    figures = {"output_tokens": stats.generated_tokens, "output_tokens_per_second": stats.generated_tokens / seconds}
    return answers, figures | {"counters": {"steps": stats.steps, **stats.counters}}


def run_job(engine, sampling, prompts):
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"input_ids": prompts}), f"{folder}/prompts.parquet")
        files = {"input": {"path": "prompts.parquet"}, "output": {"path": "out"}, "replicas": 1}
        job = files | {"engine": engine.model_dump(mode="json", exclude_defaults=True), "sampling": sampling}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        subprocess.run([sys.executable, "-m", "tokenmill", "run", f"{folder}/job.yaml", "--quiet"], check=True)
        return json.loads(Path(folder, "out/stats.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="JSON Lines, with a question and an answer each")
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD[:ROWS]")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--text", type=Path, help="prose in UTF-8, to take the passages from")
    parser.add_argument("--ways", nargs="+", default=["none", "auto"], help="values of engine.speculation")
    parser.add_argument("--medusa-heads", type=Path)
    parser.add_argument("--medusa-choices", type=json.loads, help="a tree, such as [[0],[1],[0,0]]")
    parser.add_argument("--in-process", action="store_true", help="time the executor alone, which starts sooner")
    arguments = parser.parse_args()
    problems = [json.loads(line) for line in arguments.gsm8k.read_text(encoding="utf-8").splitlines()]
    model = str(locate_model(Engine(model=arguments.model)).folder)
    text = arguments.text and arguments.text.read_text(encoding="utf-8")
    for name in arguments.workloads:
        workload, _, rows = name.partition(":")
        prompts, first_rate = encode(model, questions_of(workload, problems, text)[: int(rows) if rows else None]), None
        for way in arguments.ways:
            heads = str(arguments.medusa_heads.absolute()) if arguments.medusa_heads and way != "ngram" else None
            medusa = {"medusa_heads": heads, "medusa_choices": heads and arguments.medusa_choices}
            task = (Engine(model=model, backend="builtin", speculation=way, **medusa), SAMPLING[workload], prompts)
            stats = generate(*task)[1] if arguments.in_process else run_job(*task)
            rate, counters = stats["output_tokens_per_second"], stats["counters"]
            first_rate = first_rate or rate
            print(
                f"{name:14}{way:7}{rate:10,.1f} tokens/s {rate / first_rate:5.2f} times; "
                f"{stats['output_tokens']:,} tokens in {counters['steps']:,} steps; "
                f"{counters.get('accepted_draft_tokens', 0):,} of {counters.get('draft_tokens', 0):,} drafts accepted",
                flush=True,
            )


if __name__ == "__main__":
    main()
