"""A job's function, checked and ready to run. Its calls become the rows of a plain job, and are handled as such."""

import json
from dataclasses import dataclass, replace

import pyarrow as pa

from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.errors import InvalidJob
from tokenmill.executors.protocol import Setup
from tokenmill.inputs.columns import json_field
from tokenmill.inputs.layout import Layout, lay_out
from tokenmill.job.diagnostics import did_you_mean
from tokenmill.job.io import ResultSettings
from tokenmill.job.sampling import JOB_WIDE_OPTIONS
from tokenmill.job.spec import Job, RowSettings
from tokenmill.rollout.client import import_function
from tokenmill.rollout.messages import WorkerSetup
from tokenmill.rollout.options import SAMPLING_OPTIONS, Usage
from tokenmill.rollout.source import Source
from tokenmill.rows.prepare import check_model_fits


@dataclass(frozen=True)
class Rollout:
    worker_setup: WorkerSetup
    record_schema: pa.Schema
    call_job: RowSettings
    call_layout: Layout
    """Of an input with a column of JSON for the prompt, and for each option that a call may have."""
    defaults: dict[str, str]
    """The job's own value of each chat option among them."""

    def as_rows(self, numbers: list[int], calls: list[dict[str, str]]) -> pa.Table:
        names = ["prompt", *self.call_layout.input_names[1:]]
        columns = [
            pa.array([cells.get(name, self.defaults.get(name)) for cells in calls], pa.string()) for name in names
        ]
        return pa.table([numbers, *columns], schema=self.call_layout.schema.insert(0, pa.field("row", pa.int64())))


def open_rollout(job: Job, source: Source, setup: Setup) -> Rollout:
    """Raises `InvalidJob` for a function that cannot run. `setup` has the sampling of `Usage.sampling`."""
    usage, tokenizer = Usage.of(source), load_tokenizer(setup.model) if setup.model.tokenizer_folder else None
    template = tokenizer.chat_template if tokenizer else None
    variables = set(template.variables if template else ())
    _refuse_unknown_options(usage, variables)
    chat = sorted(usage.possible & variables - {*SAMPLING_OPTIONS, "prompt", "answer"})
    options = [*setup.sampling.columns, *chat, *["answer"] * usage.scores]

    prompts = {
        "column": "prompt" if tokenizer else "input_ids",
        "answer": "answer" if usage.scores else None,
        "chat_options": job.input.chat_options | {name: {"column": name} for name in chat},
    }
    call_job = RowSettings.model_construct(
        input=job.input.model_copy(update=prompts),
        output=ResultSettings(columns=(), text=tokenizer is not None, messages=template is not None),
        engine=job.engine,
        sampling=setup.sampling.model_copy(update={"prompt_logprobs": job.sampling.prompt_logprobs}),
    )
    layout = lay_out(pa.schema(map(json_field, [str(prompts["column"]), *options])), set(), call_job)
    layout = replace(layout, transcript=layout.transcript[:1], may_generate=True)  # of a transcript, only `messages`
    check_model_fits(call_job, layout, setup.model)
    worker_setup = WorkerSetup(
        source=source, options=options, timeout_seconds=job.rollout_timeout_seconds, max_calls=job.rollout_max_calls
    )
    defaults = {name: json.dumps(value) for name, value in job.input.chat_options.items() if name in chat}
    return Rollout(worker_setup, import_function(worker_setup), call_job, layout, defaults)


def _refuse_unknown_options(usage: Usage, variables: set[str]) -> None:
    known = {*SAMPLING_OPTIONS, *variables, "prompt", "answer"}
    for name, place in usage.certain.items():
        if name in JOB_WIDE_OPTIONS:
            raise InvalidJob(f"rollout: {place}: {name} cannot vary between calls. Set sampling.{name} in the job file")
        if name not in known:
            raise InvalidJob(
                f"rollout: {place}: {name} is neither a sampling option nor a variable of the model's chat template."
                + did_you_mean(name, known)
            )
