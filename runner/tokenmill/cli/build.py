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

    settings = dict(override.split("=", 1) for override in overrides or ())
    settings |= {"engine.backend": "tensorrt", "engine.model": str(folder)}
    if model.tokenizer_folder:
        settings["engine.tokenizer"] = str(model.tokenizer_folder)
    command = shlex.join(["tokenmill", "run", str(job_file), *(f"--set={k}={v}" for k, v in settings.items())])
    print(f"Built {folder}. To run the job on it:\n{command}")
