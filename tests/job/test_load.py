import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import environment
from tokenmill.errors import InvalidJob
from tokenmill.job.load import dump_job, load_job

MINIMAL = "input: {path: in.parquet}\noutput: {path: out}\nengine: {model: owner/name}\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.fixture
def load(tmp_path):
    return lambda text="", *overrides: load_job(write(tmp_path / "job.yaml", MINIMAL + text), overrides)


def test_each_path_is_relative_to_whoever_says_it(tmp_path, monkeypatch):
    (tmp_path / "profiles/checkpoint").mkdir(parents=True)
    write(tmp_path / "profiles/base.yaml", "engine: {model: checkpoint, tokenizer: owner/name, executor_worker: bin/w}")
    path = write(
        tmp_path / "jobs/job.yaml", "extends: ../profiles/base.yaml\ninput: {path: [a/*.csv, 's3://b/c', ~/d]}"
    )
    monkeypatch.chdir(tmp_path)
    job = load_job(path, ["output.path=2024"])
    assert job.input.path == (f"{tmp_path}/jobs/a/*.csv", "s3://b/c", str(Path.home() / "d"))
    assert job.output.path == tmp_path / "2024"
    assert (job.engine.model, job.engine.tokenizer) == (f"{tmp_path}/profiles/checkpoint", "owner/name")
    assert job.engine.executor_worker == tmp_path / "profiles/bin/w"


def test_later_layers_win_key_by_key(tmp_path, load):
    write(tmp_path / "a.yaml", "sampling: {seed: 1, top_k: 5, top_p: 0.5, stop: [a, b], json_schema: {type: object}}")
    write(tmp_path / "b.yaml", "sampling: {seed: 2, max_tokens: 9, min_tokens: 1, json_schema: {enum: [null]}}")
    job = load(
        "extends: [a.yaml, b.yaml]\nslurm:\nsampling: {stop: c, top_k: null, min_tokens: 2}", "sampling.min_tokens=3"
    )
    sampling = job.sampling
    assert (sampling.seed, sampling.max_tokens, sampling.top_p, sampling.min_tokens) == (2, 9, 0.5, 3)
    assert (sampling.stop, sampling.top_k, sampling.json_schema) == (("c",), None, '{"enum": [null]}')


def test_a_mapping_is_a_job_and_is_left_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = {"input": {"path": Path("in")}, "output": {"path": "out"}, "engine": {"model": "owner/name"}}
    assert load_job(source, ["input.limit=3"]).input.path == (str(tmp_path / "in"),)
    assert source["input"] == {"path": Path("in")}


@pytest.mark.parametrize(
    ("text", "setting", "value"),
    [
        ("sampling: {temperature: 1e-5}", "sampling.temperature", 1e-5),
        (
            "sampling: {stop: [yes, no, 010, 1.50, true, null]}",
            "sampling.stop",
            ("yes", "no", "010", "1.50", "true", "null"),
        ),
        ("sampling: {stop: 7}", "sampling.stop", ("7",)),
        ("sampling: {logprobs: yes}", "sampling.logprobs", True),
        ("sampling: {max_tokens: 1_000}", "sampling.max_tokens", 1000),
        ("sampling: {seed: 010}", "sampling.seed", 10),
        ("sampling: {max_tokens: {column: 2024}}", "sampling.columns", {"max_tokens": "2024"}),
        ("slurm: {time: 4:00:00}", "slurm.time", "4:00:00"),
        ("slurm:\n  time: 12:00:00", "slurm.time", "12:00:00"),
        ("sampling: {<<: [{seed: 1}, {seed: 2, n: 1}], top_k: 3}", "sampling.seed", 1),
        ("sampling: {stop: &words [a], choices: *words}", "sampling.choices", ("a",)),
    ],
)
def test_yaml_as_people_type_it(load, text, setting, value):
    section, name = setting.split(".")
    assert getattr(getattr(load(text), section), name) == value


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("Question: ", ("Question: ",)),
        ("# x=1", ("# x=1",)),
        ("007", ("007",)),
        ('["\\n", no]', ("\n", "no")),
        ("", ()),
    ],
)
def test_overrides_are_taken_as_typed(load, override, value):
    assert load("sampling: {stop: x}", f"sampling.stop={override}").sampling.stop == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, load, encoding):
    text = "sampling:\n  stop: |\n    é\n    b\n"
    assert load_job(write(tmp_path / "w.yaml", (MINIMAL + text).replace("\n", "\r\n").encode(encoding))) == load(text)


BOMB = "a: &0 [x, x]\n" + "".join(f"a{n}: &{n + 1} [*{n}, *{n}, *{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "sampling:\n  temprature: 1",
            r"job.yaml, line 5: sampling.temprature: unknown key. Did you mean temperature\?",
        ),
        ("samplng: {}", r"line 4: samplng: unknown key. Did you mean sampling\?"),
        ("max_tokens: 5", r"Did you mean sampling.max_tokens\?"),
        ("sampling: {max_new_tokens: 5}", r"Did you mean sampling.max_tokens\?"),
        ("sampling: {replicas: 5}", "belongs at the top level"),
        ("sampling: {top_p: 1.5}", "line 4: sampling.top_p: should be less than or equal to 1, not 1.5"),
        ("sampling: {max_tokens: true}", "sampling.max_tokens: should be a valid integer.*not 'true'"),
        ("sampling:\n  stop_ids:\n    - 1\n    - x", r"line 7: sampling.stop_ids\[1\]: should be a valid integer"),
        ("sampling: {n: 2}", "line 4: sampling: greedy decoding would give the same answer 2 times"),
        ("sampling: {logprobs: {column: a}}", "logprobs cannot come from a column"),
        ("sampling: {max_tokens: {colum: a}}", r"write a column as \{column: name\}"),
        ("sampling: {json_schema: schema.json}", "should be a JSON schema"),
        ("sampling: 5", "sampling: should hold keys and values"),
        ("replicas: all", "replicas: should be 'auto', or should be a valid integer"),
        ("sampling:\n  n: 1\n  n: 2", r"line 6: duplicate key n \(first on line 5\)"),
        ("sampling:\n\tn: 1", "line 5: YAML does not allow a tab"),
        ("sampling:\n  regex: {{ x }}", "line 5: quote a value"),
        ("sampling:\n  stop: Answer: x", "line 5: .*quote a value that holds ': '"),
        ("sampling:\n  n:\xa01\n  seed: 2", "line 6: .*no-break space"),
        ("sampling: {stop: [a}", "line 4"),
        ("plan: !!python/object/apply:os.getcwd []", "line 4: the tag .* is not supported"),
        ("extends: job.yaml", "extends itself"),
        ("extends: other.yaml", "line 4: extends: there is no file .*other.yaml"),
        ("a: &a [*a]", "an alias holds itself"),
        pytest.param(BOMB, "more than 100,000 values", id="alias bomb"),
        pytest.param("#" * 2**20, "1 MiB at most", id="huge"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InvalidJob, match=message):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("engine.modle=a/b", r"Did you mean model\?"),
        ("engine.dtype=bfloat", r"--set: engine.dtype: .*Did you mean bfloat16\?"),
        ("engine.model=null", "engine.model: is required"),
        ("sampling", "expected KEY=VALUE"),
        ("output.path=s3://bucket/out", "output.path: should be a folder"),
        ("output.path=$SCRATCH/out", "variables are not expanded"),
        (
            "input.template=[{role: user, contnt: x}]",
            r"input.template\[0\].contnt: unknown key. Did you mean content\?",
        ),
    ],
)
def test_a_mistake_in_an_override_is_named(load, override, message):
    with pytest.raises(InvalidJob, match=message):
        load("", override)


def test_a_mistake_in_a_profile_names_the_profile(tmp_path, load):
    write(tmp_path / "base.yaml", "\nsampling: {top_k: 0}")
    with pytest.raises(InvalidJob, match=r"base.yaml, line 2: sampling.top_k"):
        load("extends: base.yaml\nsampling: {seed: 1}")


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "https://example.com/a.csv?X-Amz-Signature=hunter2"])
def test_credentials_in_a_url_are_refused_and_not_repeated(load, url):
    with pytest.raises(InvalidJob, match="holds credentials") as refusal:
        load("", f"input.path={url}")
    assert "hunter2" not in str(refusal.value)


def test_a_dumped_job_loads_back_equal_from_anywhere(tmp_path, load):
    job = load(
        r"""sampling: {stop: ["1e5", "null", "\n", " a", "é\u2028", "4:00", "09"], top_p: 1e-7, n: {column: k}}""",
        "engine.options={a: null, b: '1', c: [1.0, {d: no}]}",
        "input.template=[{role: user, content: '{{ q }}: #'}]",
        "tune.grid.engine.max_batch_size=[1, 2]",
    )
    again = load_job(write(tmp_path / "elsewhere/job.yaml", dump_job(job)))
    assert again == job
    assert again.tune.grid == {"engine.max_batch_size": (1, 2)}
    assert "max_tokens" not in again.sampling.model_fields_set


def test_a_mistake_is_reported_before_anything_heavy_is_imported(tmp_path):
    path = write(tmp_path / "job.yaml", MINIMAL + "sampling: {sed: 1}")
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill", "check", path]
    process = subprocess.run(command, capture_output=True, text=True, env=environment())
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 2
    assert "Did you mean seed?" in process.stderr and "Traceback" not in process.stderr
    assert "pydantic" in imported and not imported & {"pyarrow", "numpy", "torch", "transformers", "mpi4py"}


TYPED = "input:\n  path: a.csv\noutput:\n  path: out\nengine:\n  model: a/b\nsampling:\n  "


@pytest.mark.parametrize(
    ("line", "override", "message"),
    [
        ("stop: ###", "", "line 8: # starts a comment"),
        (r"stop: ['\nQ:']", "", "line 8: sampling.stop: .n is a line break only in double quotes"),
        ("", r"sampling.stop=\n", "--set: sampling.stop: .n is a line break"),
        ("", r"input.template={{ q }}\nAnswer:", "input.template: .n is a line break"),
        ("", "output.path=/scratch/$USER/out", "variables are not expanded"),
        ("choices: yes, no", "", r"should be a list, as in \[a, b\]"),
        ("regex: [A-D]", "", "Quote text that starts with"),
        (r'regex: "\d+"', "", "in single quotes"),
        ("stop: *", "", "quote a value that starts with"),
        ("logprobs: 5", "", "set sampling.top_logprobs"),
        ("max_tokens:100", "", "a space after its colon"),
    ],
)
def test_what_yaml_would_read_otherwise_than_it_was_meant(tmp_path, line, override, message):
    (tmp_path / "job.yaml").write_text(TYPED + line)
    with pytest.raises(InvalidJob, match=message):
        load_job(tmp_path / "job.yaml", [override] if override else [])


def test_backslashes_that_are_meant_stay(tmp_path):
    (tmp_path / "job.yaml").write_text(TYPED + r"""stop: ["\n", "\\n", \newpage]  ## three""")
    job = load_job(tmp_path / "job.yaml", [r"input.template={{ steps | join('\n') }}"])
    assert job.sampling.stop == ("\n", r"\n", r"\newpage")
    (tmp_path / "again.yaml").write_text(dump_job(job))
    assert load_job(tmp_path / "again.yaml") == job


def test_null_as_a_type_in_a_json_schema(tmp_path):
    (tmp_path / "job.yaml").write_text(
        TYPED + "json_schema: {anyOf: [{type: [string, null]}, {type: null}], default: null}"
    )
    expected = '{"anyOf": [{"type": ["string", "null"]}, {"type": "null"}], "default": null}'
    assert load_job(tmp_path / "job.yaml").sampling.json_schema == expected
