"""What counts as the same job, judged on real job files, inputs and model folders."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import store
from support.jobs import random_prompts, write_job
from tokenmill.cluster.gpus import Gpu
from tokenmill.cluster.placement import RankHost
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.load import load_job
from tokenmill.report.finish import finish_attempt
from tokenmill.rows.finish import result_schema
from tokenmill.runtime.resolve import resolve
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.fingerprint import describe_changes, job_fingerprint
from tokenmill.store.redact import redact


def fingerprint(job_file, *overrides, has_gpu=False):
    job = load_job(job_file, overrides)
    dataset = open_dataset(job)
    resolved = resolve(job, [RankHost("here", (Gpu("0", "GPU-0"),) * has_gpu)])
    return job_fingerprint(
        job, resolved.setup, resolved.dtype, dataset.fingerprint(), result_schema(job, dataset.layout)
    )


@pytest.fixture
def job_file(tmp_path):
    path = write_job(tmp_path / "job", pa.table({"input_ids": random_prompts(5), "topic": list("abcde")}))
    (path.parent / "model/model.safetensors").write_bytes(b"weights")
    (path.parent / "model/tokenizer.json").write_text("{}")
    return path


@pytest.mark.parametrize(
    "override",
    [
        *("replicas=3", "plan=false", "max_error_rate=1", "slurm.nodes=4", "sampling.timeout_seconds=9"),
        *("input.limit=2", "input.too_long=keep_end", "input.window_mb=1", "input.column=input_ids"),
        *("output.commit_seconds=1", "output.part_mb=1", "output.text=false", "output.columns=[input_ids, topic]"),
        *("engine.tensor_parallel=2", "engine.max_batch_size=2", "engine.kv_fraction=0.5", "engine.dtype=float32"),
    ],
)
def test_what_may_change(job_file, override):
    assert fingerprint(job_file, override) == fingerprint(job_file)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("sampling.max_tokens=9", "sampling.max_tokens was 8 and is now 9"),
        ("sampling.seed=1", "sampling.seed"),
        ("sampling.logprobs=true", "sampling.logprobs"),
        ("engine.dtype=bfloat16", "engine.dtype was float32 and is now bfloat16"),
        ("engine.kv_dtype=fp8", "engine.kv_dtype"),
        ("engine.weights=random", "engine.weights"),
        ("engine.eos_ids=5", "engine.eos_ids"),
        ("engine.options.refused_id=4", "engine.options.refused_id"),
        ("output.columns=topic", "output columns"),
        ("output.include_prompt=true", "output.include_prompt"),
    ],
)
def test_a_changed_setting_is_named(job_file, override, named):
    assert named in "\n".join(describe_changes(fingerprint(job_file), fingerprint(job_file, override)))


def test_the_same_job_file_has_another_precision_on_a_gpu(job_file):
    changes = describe_changes(fingerprint(job_file), fingerprint(job_file, has_gpu=True))
    assert changes == ["engine.dtype was float32 and is now bfloat16"]


def test_changed_files_are_named_and_copies_are_no_change(job_file, tmp_path):
    original, copy = fingerprint(job_file), shutil.copytree(job_file.parent, tmp_path / "copy")
    (copy / "model/README.md").write_text("notes")
    assert fingerprint(copy / "job.yaml", f"engine.model={copy / 'model'}") == original
    (copy / "model/model.safetensors").write_bytes(b"Weights")
    (copy / "model/tokenizer.json").write_text("[]")
    pq.write_table(pq.read_table(copy / "prompts.parquet").take([1, 0, 2, 3, 4]), copy / "prompts.parquet")
    assert describe_changes(original, fingerprint(copy / "job.yaml", f"engine.model={copy / 'model'}")) == [
        "input file prompts.parquet has changed",
        "model file model.safetensors has changed",
        "tokenizer file tokenizer.json has changed",
    ]


def test_no_secret_reaches_the_output_and_the_saved_job_is_the_same_job(job_file):
    secrets = {"api_key": "hunter2", "hub": {"token": "hunter2"}, "url": "https://me:hunter2@localhost/a?sig=hunter2"}
    overrides = [
        f"engine.options={json.dumps(secrets)}",
        "slurm.setup=[export HF_TOKEN=hunter2]",
        "sampling.regex=key=a",
    ]
    job, expected = load_job(job_file, overrides), fingerprint(job_file, *overrides)
    with begin_attempt(job, expected, 5, 1) as attempt:
        store.commit(store.writer_for(attempt), store.results([0]))
        finish_attempt(attempt, failure="cannot reach https://me:hunter2@localhost")
    assert [path for path, content in store.snapshot(job.output.path).items() if b"hunter2" in content] == []
    assert fingerprint(attempt.out.job_file) == expected


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://id:a/b+c@bucket/x?endpoint_override=y", "s3://bucket/x"),
        ("export AWS_SECRET_ACCESS_KEY='a b' TMPDIR=/tmp", "export AWS_SECRET_ACCESS_KEY=*** TMPDIR=/tmp"),
        ("--export=ALL,HF_TOKEN=a,MAX_TOKENS=3", "--export=ALL,HF_TOKEN=***,MAX_TOKENS=3"),
        ("hf auth login --token abc", "hf auth login --token ***"),
        ("eos_token=2 tokenizer=a the token is bad", "eos_token=2 tokenizer=a the token is bad"),
        ("/data/what?.parquet", "/data/what?.parquet"),
    ],
)
def test_redaction(text, shown):
    assert redact(text) == shown
