"""`tokenmill build`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tokenmill.cli.arguments import JobFile, Overrides


def build(
    job_file: JobFile,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The engine folder to make.", show_default=False)],
    overrides: Overrides = None,
) -> None:
    """Build a TensorRT engine from the job's checkpoint, with the job's parallelism and limits."""
    from tokenmill.job.load import load_job

    job = load_job(job_file, overrides or ())

    from tokenmill.checkpoint.files import locate_model
    from tokenmill.executors.protocol import Setup
    from tokenmill.executors.tensorrt_llm.build import build_engine

    engine = job.engine.model_copy(update={"backend": "tensorrt"})
    model, folder = locate_model(engine), folder.resolve()
    build_engine(Setup(engine=engine, sampling=job.sampling, model=model), folder)

    settings = [*(overrides or ()), "engine.backend=tensorrt", f"engine.model={folder}"]
    settings += [f"engine.tokenizer={model.tokenizer_folder}"] if model.tokenizer_folder else []
    command = shlex.join(["tokenmill", "run", str(job_file), *(f"--set={setting}" for setting in settings)])
    print(f"Built {folder}. To run the job on it:\n{command}")
