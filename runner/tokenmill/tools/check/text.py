"""The findings as people read them."""

from collections.abc import Iterator

from tokenmill.executors.builtin.fit import USEFUL_SEQUENCES
from tokenmill.report.format import counted, duration, number, percent, printable, size
from tokenmill.tools.check.schema import (
    Findings,
    PromptFindings,
    RolloutFindings,
)

_PROMPT_CHARS_SHOWN, _IDS_SHOWN, _REPLICAS_SHOWN = 1200, 24, 8
_KINDS = {
    "ids": "token ids in",
    "text": "text in",
    "chat": "chat messages in",
    "json": "JSON in",
    "template": "a template over",
    "openai": "the requests of an OpenAI batch in",
}
_PADDING_REMEDY = "Add an attention_mask column or set input.pad_id, or the model will read it."
_SIGNS = {
    "double_bos": "start with BOS twice. Were they tokenised with special tokens after a chat template?",
    "no_bos": "lack the BOS that this model's tokenizer puts in front of a text.",
    "left_padding": f"seem to start with padding. {_PADDING_REMEDY}",
    "right_padding": f"seem to end with padding. {_PADDING_REMEDY}",
}


def describe(findings: Findings) -> str:
    engine = {"Engine": _engine(findings), "Placement": _placement(findings), "GPU memory": _fit(findings)}
    if "rollout" in findings:
        sections = {"Rollout": _rollout(findings), **engine}
    else:
        sections = {
            "Input": _input(findings),
            **engine,
            "First prompt": _first_prompt(findings),
            "Prompt tokens": _prompt_tokens(findings),
            "Planning": _planning(findings),
            "Error rows": _errors(findings),
            "Output": _output(findings),
            "Time": _time(findings),
        }
    sections["Warning"] = _warnings(findings)
    return "\n".join(
        f"{'' if index else title:15}{printable(line, 2000)}".rstrip()
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _input(findings: PromptFindings) -> Iterator[str]:
    prompt = f"{_KINDS[findings['prompt']['kind']]} {', '.join(findings['prompt']['columns']) or 'no column'}"
    yield f"{counted(findings['rows'], 'row')} in {counted(findings['files'], 'file')}; the prompt is {prompt}"
    if findings["examined_rows"] < findings["rows"]:
        yield f"The counts below are estimates from {counted(findings['examined_rows'], 'row')}; --sample takes more."


def _rollout(findings: RolloutFindings) -> Iterator[str]:
    rollout = findings["rollout"]
    yield f"{rollout['function']}, from {', '.join(rollout['files'])}"
    yield f"It gets {counted(findings['rows'], 'row')} with {', '.join(rollout['input_columns'])}."
    yield f"Its calls may set {', '.join(rollout['options']) or 'no option'}."
    yield f"It returns {', '.join(f'{name} ({kind})' for name, kind in rollout['record'].items())}."
    yield "It was imported, but not run. To try it on a few rows, run the job with --set input.limit=10."


def _engine(findings: Findings) -> Iterator[str]:
    context = counted(findings["context_tokens"], "token")
    yield f"{findings['model']}, with a context of {context} and EOS ids {findings['eos_ids']}"
    yield f"The backend is {findings['backend']}, because {findings['backend_reason']}."


def _placement(findings: Findings) -> Iterator[str]:
    placement = findings["placement"]
    replicas, gpus = placement["replicas"], counted(placement["gpus_per_replica"], "GPU")
    hardware = f"of {gpus} each" if placement["gpus"] else "with no GPU"
    mode = "" if placement["mode"] == "single" else f", in {placement['mode']} mode"
    yield f"{counted(len(replicas), 'replica')} {hardware}, {placement['where']}{mode}"
    for index, nodes in enumerate(replicas[:_REPLICAS_SHOWN] if placement["gpus"] else ()):
        yield f"replica {index}: " + "; ".join(f"{node}, GPU {','.join(names)}" for node, names in nodes.items())
    if placement["gpus"] and len(replicas) > _REPLICAS_SHOWN:
        yield f"and {number(len(replicas) - _REPLICAS_SHOWN)} more"


def _fit(findings: Findings) -> Iterator[str]:
    if (fit := findings["fit"]) is None:
        return
    held = f"{counted(fit['sequences'], 'sequence')} of {number(fit['sequence_tokens'])} tokens"
    rest = f"the rest holds about {held}" if fit["sequences"] else "that leaves no room for a sequence"
    yield f"The weights take {size(fit['weight_bytes'])} of each GPU's {size(fit['gpu_bytes'])}, and {rest}."
    useful = f"a useful batch of {USEFUL_SEQUENCES}"
    if least := fit["least_tensor_parallel"]:
        yield f"The least engine.tensor_parallel that holds {useful} is {least}."
    else:
        yield f"No engine.tensor_parallel holds {useful}: try engine.quantization and engine.kv_dtype: fp8."


def _first_prompt(findings: PromptFindings) -> Iterator[str]:
    if (prompt := findings["first_prompt"]) is None:
        return
    ids, text = [str(id_) for id_ in prompt["ids"]], prompt["text"] or ""
    if len(ids) > _IDS_SHOWN:
        ids[_IDS_SHOWN // 2 : -_IDS_SHOWN // 2] = ["..."]
    if len(text) > _PROMPT_CHARS_SHOWN:
        text = f"{text[: _PROMPT_CHARS_SHOWN // 2]} [...] {text[-_PROMPT_CHARS_SHOWN // 2 :]}"
    yield f"row {prompt['row']}, {counted(len(prompt['ids']), 'token')}: {' '.join(ids)}"
    yield from (f"| {line}" for line in (text.split("\n") if text else ()))


def _prompt_tokens(findings: PromptFindings) -> Iterator[str]:
    if lengths := findings["prompt_lengths"]:
        percentiles = ", ".join(f"{name} {number(length)}" for name, length in lengths.items())
        yield f"{number(findings['prompt_tokens'])} in all; {percentiles}"
    if findings["truncated_rows"]:
        yield f"{counted(findings['truncated_rows'], 'row')} will be truncated."


def _planning(findings: PromptFindings) -> Iterator[str]:
    planned, unplanned = findings["shared_prefill"]["planned"], findings["shared_prefill"]["input_order"]
    yield f"Shared prefixes save {percent(planned)} of the prefill, against {percent(unplanned)} in input order."


def _errors(findings: PromptFindings) -> Iterator[str]:
    yield f"{number(findings['error_rows'])} ({percent(findings['error_rows'] / findings['rows'])})"
    for code, error in findings["errors"].items():
        yield f"{code}: {counted(error['rows'], 'row')}"
        yield from (f"  row {row}: {message}" for row, message in error["examples"].items())


def _output(findings: PromptFindings) -> Iterator[str]:
    disk = (
        f"{size(findings['max_disk_bytes'])} of disk before compression ({size(findings['free_disk_bytes'])} is free)"
    )
    yield f"At most {counted(findings['max_output_tokens'], 'token')} and about {disk}"


def _time(findings: PromptFindings) -> Iterator[str]:
    if (time := findings["time"]) is None:
        yield "For GPU-hours, give --rate, or --bench with a report of `tokenmill bench`."
        return
    rate = f"{number(time['output_tokens_per_second_per_gpu'])} output tokens/s per GPU"
    wall = duration(3600 * time["max_wall_hours"])
    yield f"At most {number(time['max_gpu_hours'])} GPU-hours at {rate}: {wall} with this placement"
    if time["gpu_hours_at_benchmark_lengths"]:
        yield f"About {number(time['gpu_hours_at_benchmark_lengths'])} if answers are as long as the benchmark's"


def _warnings(findings: Findings) -> Iterator[str]:
    yield from findings["warnings"]
    for sign, count in findings["signs"].items() if "signs" in findings else ():
        yield f"{number(count)} of the prompts {_SIGNS[sign]}"
    if unused := findings["placement"]["unused_gpus"]:
        yield f"{counted(unused, 'GPU')} would be left unused."
    if "max_disk_bytes" in findings and findings["max_disk_bytes"] > findings["free_disk_bytes"]:
        yield "The results may not fit on the disk."
    yield from (findings["output_problem"] or "").splitlines()
