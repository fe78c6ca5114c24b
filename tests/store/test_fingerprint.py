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
from tokenmill.errors import InvalidJob
from tokenmill.job.load import load_job
from tokenmill.report.finish import finish_attempt
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.store import fingerprint
from tokenmill.store.attempt import begin_attempt
from tokenmill.store.changes import check_output
from tokenmill.store.mends import MENDS
from tokenmill.store.redact import redact


def prepare(job_file, *overrides, gpus=()):
    job = load_job(job_file, overrides)
    ready = preflight(job, RunOptions(), [RankHost("here", gpus)])
    return job, ready.fingerprint, ready.dataset.num_rows


def begin(job_file, *overrides, failure=None, **options):
    """Commits one row."""
    with begin_attempt(*prepare(job_file, *overrides, **options), 1) as attempt:
        store.commit(store.writer_for(attempt), store.results([0]))
        attempt.files.close(patience_seconds=60)
        finish_attempt(attempt, failure)
    return attempt


def changes(job_file, *overrides, **options):
    try:
        check_output(*prepare(job_file, *overrides, **options))
    except InvalidJob as error:
        return [line.strip() for line in str(error).splitlines()[1:-1]]
    return []


@pytest.fixture
def job_file(tmp_path):
    path = write_job(tmp_path / "job", pa.table({"input_ids": random_prompts(5), "topic": list("abcde")}))
    (path.parent / "model/model.safetensors").write_bytes(b"weights")
    (path.parent / "model/tokenizer.json").write_text("{}")
    return path


def test_what_may_change(job_file):
    begin(job_file)
    for override in (
        *("replicas=1", "plan=false", "max_error_rate=1", "slurm.nodes=4", "sampling.timeout_seconds=9"),
        *("input.limit=9", "input.too_long=keep_end", "input.window_mb=1", "input.column=input_ids"),
        *("output.commit_seconds=1", "output.part_mb=1", "output.text=false", "output.columns=[input_ids, topic]"),
        *("engine.max_batch_size=2", "engine.kv_fraction=0.5", "engine.dtype=float32", "sampling.max_tokens=9"),
    ):
        assert changes(job_file, override) == [], override


def test_a_changed_setting_is_named(job_file):
    begin(job_file)
    for override, named in [
        ("sampling.seed=1", "sampling.seed was 0 and is now 1"),
        ("sampling.logprobs=true", "sampling.logprobs"),
        ("engine.dtype=bfloat16", "engine.dtype was float32 and is now bfloat16"),
        ("engine.kv_dtype=fp8", "engine.kv_dtype"),
        ("engine.weights=random", "engine.weights"),
        ("engine.eos_ids=5", "engine.eos_ids"),
        ("engine.options.refused_id=4", "engine.options.refused_id"),
        ("output.columns=topic", "output columns"),
        ("output.include_prompt=true", "output.include_prompt"),
    ]:
        assert named in "\n".join(changes(job_file, override))


def test_a_setting_that_an_older_manifest_lacks_is_equal_at_its_default(job_file):
    path = begin(job_file).out.manifest
    manifest = json.loads(path.read_text())
    del manifest["settings"]["sampling.presence_penalty"]
    path.write_text(json.dumps(manifest))
    assert changes(job_file) == []
    assert changes(job_file, "sampling.presence_penalty=1") == ["sampling.presence_penalty is new"]


def test_a_folder_never_mixes_results_from_before_and_after_a_mend(job_file, monkeypatch):
    begin(job_file)
    monkeypatch.setattr(fingerprint, "mends", lambda *job: {"spaces": "spaces are kept now"})
    assert changes(job_file) == ["spaces are kept now"]
    begin(job_file, "output.path=" + str(job_file.parent / "later"))
    assert changes(job_file, "output.path=" + str(job_file.parent / "later")) == []


def test_a_folder_that_this_release_began_has_every_mend(job_file, monkeypatch):
    begin(job_file)
    monkeypatch.setattr(fingerprint, "mends", lambda *job: MENDS)
    assert changes(job_file) == []


def test_the_precision_is_that_of_the_device(job_file):
    begin(job_file, gpus=(Gpu("0", "GPU-0", capability=(7, 0)),))
    assert changes(job_file) == ["engine.dtype was float16 and is now float32"]
    assert changes(job_file, gpus=(Gpu("0", "GPU-0"),)) == ["engine.dtype was float16 and is now bfloat16"]


def test_changed_files_are_named_and_copies_are_no_change(job_file, tmp_path):
    begin(job_file)
    copy = shutil.copytree(job_file.parent, tmp_path / "copy")
    (copy / "model/README.md").write_text("notes")
    assert changes(copy / "job.yaml", f"engine.model={copy / 'model'}") == []
    (copy / "model/model.safetensors").write_bytes(b"Weights")
    (copy / "model/tokenizer.json").write_text("[]")
    (copy / "model/chat_template.jinja").write_text("{{ messages }}")
    pq.write_table(pq.read_table(copy / "prompts.parquet").take([1, 0, 2, 3, 4]), copy / "prompts.parquet")
    assert changes(copy / "job.yaml", f"engine.model={copy / 'model'}") == [
        "model file model.safetensors has changed",
        "tokenizer file tokenizer.json has changed",
        "tokenizer file chat_template.jinja is new",
        "input file prompts.parquet has changed",
    ]


def test_no_secret_reaches_the_output_and_the_saved_job_is_the_same_job(job_file):
    secrets = {"api_key": "hunter2", "hub": {"token": "hunter2"}, "url": "https://me:hunter2@localhost/a?sig=hunter2"}
    overrides = [
        f"engine.options={json.dumps(secrets)}",
        "slurm.setup=[export HF_TOKEN=hunter2]",
        "sampling.regex=key=a",
    ]
    out = begin(job_file, *overrides, failure="cannot reach https://me:hunter2@localhost").out
    assert [path for path, content in store.snapshot(out.path).items() if b"hunter2" in content] == []
    assert changes(out.job_file) == []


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
