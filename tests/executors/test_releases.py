"""tokenmill beside each release of TensorRT-LLM that it supports, and every example job there."""

import email
import importlib.metadata
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from safetensors.numpy import save_file

from support.jobs import read_rows
from support.models import SMOLLM, save_tiny_model
from support.slurm import open_mpi  # noqa: F401
from support.tensorrt import LATE_1_3, MIDDLE_1_3, RELEASES, copy_standin
from tokenmill.checkpoint.locate import locate_model
from tokenmill.cluster.placement import RankHost
from tokenmill.executors.tensorrt_llm.installation import find_installation
from tokenmill.job.engine import Engine
from tokenmill.job.load import load_job
from tokenmill.runtime.resolve import resolve

ROOT = Path(__file__).parents[2]
JOBS = sorted({*ROOT.glob("jobs/**/*.yaml")} - {*ROOT.glob("jobs/tensorrt/*.yaml")})  # those that name a checkpoint
# Of the packages that TensorRT-LLM brings, those that tokenmill uses, or that bound one which it does.
BROUGHT = {"datasets", "llguidance", "numpy", "transformers"}


def on_model(path, model, tmp_path):
    """Settings that leave the job's backend to `auto`, on this model, with Medusa heads to match if it has any."""
    settings = ["engine.backend=auto", f"engine.model={model}"]
    if load_job(path).engine.medusa_heads:
        block = {"weight": np.zeros((64, 64), np.float32), "bias": np.zeros(64, np.float32)}
        heads = {f"{head}.0.linear.{name}": values for head in range(4) for name, values in block.items()}
        save_file(heads, tmp_path / "heads.safetensors")
        settings.append(f"engine.medusa_heads={tmp_path}")
    return settings


def backend_on_gpus(path, settings):
    job = load_job(path, [*settings, "engine.device=cuda"])
    return resolve(job, [RankHost.here("cpu")], overwrite=True).setup.engine.backend


@pytest.mark.parametrize("release", [*RELEASES, MIDDLE_1_3])
def test_auto_finds_a_backend_for_every_example_job(standin, tiny_model, tmp_path, release):
    standin(release)
    backends = {path.stem: backend_on_gpus(path, on_model(path, tiny_model, tmp_path)) for path in JOBS}
    scoring = {"distillation", "multiple-choice", "teacher-logprobs"} if find_installation().has_cpp_sampler else ()
    assert backends == dict.fromkeys(backends, "trtllm") | dict.fromkeys(["labels", "medusa", *scoring], "builtin")


@pytest.mark.parametrize("name", ["tp8", "two-nodes"])
def test_a_release_without_engines_runs_an_engines_job_on_its_checkpoint(standin, tiny_model, tmp_path, name):
    standin(LATE_1_3)
    path = ROOT / f"jobs/tensorrt/{name}.yaml"
    assert backend_on_gpus(path, [*on_model(path, tiny_model, tmp_path), f"engine.tokenizer={tiny_model}"]) == "trtllm"


def published_pins(release):
    """The package index has only a stub, whose build step would download the real wheel. So pip must not see it."""
    from pip._internal.commands import create_command

    index = create_command("install").parse_args([])[0].index_url.rstrip("/") + "/tensorrt-llm/"
    request = urllib.request.Request(index, headers={"Accept": "application/vnd.pypi.simple.v1+json"})
    with urllib.request.urlopen(request) as listing:
        urls = {file["filename"]: file["url"] for file in json.load(listing)["files"]}
    name = f"tensorrt_llm-{release}"
    with urllib.request.urlopen(urllib.parse.urljoin(index, urls[f"{name}.tar.gz"])) as download:
        archive = io.BytesIO(download.read())
    with tarfile.open(fileobj=archive) as stub:
        metadata = email.message_from_binary_file(stub.extractfile(f"{name}/PKG-INFO"))
    pins = map(Requirement, metadata.get_all("Requires-Dist"))
    return [pin for pin in pins if not pin.marker or pin.marker.evaluate({"extra": ""})]


def install_beside(release, folder):
    """An environment with `.[tensorrt]`, where the stand-in is installed as this release, with its real pins.

    torch is this process's own, as the index has the pinned ones only with gigabytes of CUDA.
    """
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    shutil.move(copy_standin(folder / "standin", release) / "tensorrt_llm", site)
    torch = importlib.metadata.distribution("torch")
    for path in torch.locate_file("").iterdir():
        if path.name.partition("-")[0] in ("torch", "torchgen", "functorch"):
            (site / path.name).symlink_to(path)

    pins = published_pins(release)
    (torch_pin,) = (pin for pin in pins if pin.name == "torch")
    (folder / "pins.txt").write_text("".join(f"{pin.name}{pin.specifier}\n" for pin in pins if pin is not torch_pin))
    lines = ["Metadata-Version: 2.1", "Name: tensorrt_llm", f"Version: {release}", "Requires-Dist: torch"]
    lines += [f"Requires-Dist: {pin}" for pin in pins if pin.name in BROUGHT]
    (record := site / f"tensorrt_llm-{release}.dist-info").mkdir()
    (record / "METADATA").write_text("\n".join(lines))
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--constraint={folder}/pins.txt"]
    subprocess.run([folder / "bin/pip", "install", *options, f"{ROOT}[tensorrt,builtin]"], check=True)

    (installed,) = importlib.metadata.distributions(name="tokenmill", path=[str(site)])
    ours = next(each for each in map(Requirement, installed.requires) if each.name == "torch")
    assert any((ours.specifier & torch_pin.specifier).filter(bound.version for bound in torch_pin.specifier))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """The stand-in runs only float32 Llamas, and the examples have SmolLM2's ids and Qwen3's chat options."""
    settings = {"vocab_size": 49152, "max_position_embeddings": 8192}
    folder = save_tiny_model(tmp_path_factory.mktemp("small"), with_tokenizer=False, **settings)
    for file in locate_model(Engine(model=SMOLLM), weights=False).folder.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    options = "{% if tools %}{{ tools | tojson }}{% endif %}{% if enable_thinking %}Think.{% endif %}"
    (folder / "chat_template.jinja").write_text(options + template)
    return folder


@pytest.mark.slow
@pytest.mark.openmpi
@pytest.mark.parametrize("release", RELEASES)
def test_every_example_job_runs_beside_the_releases_own_pins(open_mpi, small_model, tmp_path, release):
    install_beside(release, tmp_path / "venv")

    def tokenmill(*arguments, settings):
        command = [tmp_path / "venv/bin/tokenmill", *arguments, *(f"--set={setting}" for setting in settings)]
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ""})

    for path in JOBS:
        settings = [f"output.path={tmp_path / path.stem}", "input.limit=2"]
        settings += on_model(path, SMOLLM if path.stem == "labels" else small_model, tmp_path)
        if (sampling := load_job(path).sampling).uses("max_tokens") and sampling.max_tokens > 64:
            settings.append("sampling.max_tokens=8")
        findings = tokenmill("check", path, "--json", settings=[*settings, "engine.device=cuda"])
        backend = json.loads(findings)["backend"]  # what `auto` means there; `builtin` then makes do with the CPU
        tokenmill("run", path, settings=[*settings, f"engine.backend={backend}"])
        assert {(line["row"], line["error"]) for line in read_rows(tmp_path / path.stem)} == {(0, None), (1, None)}
    assert [line["output_text"] for line in read_rows(tmp_path / "labels")] == [" positive", " negative"]
    shutil.rmtree(tmp_path / "venv")
