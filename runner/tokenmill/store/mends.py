"""Each way in which this release gives a job other prompts or texts than 0.1.0 did, so that no folder mixes the two.

The manifest keeps the keys, so they are never reworded. A folder that lacks one is refused with its sentence.
"""

import jinja2
import pyarrow as pa
from jinja2 import nodes

from tokenmill.checkpoint.files import ModelFiles
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.inputs.columns import holds_json
from tokenmill.inputs.dataset import Dataset
from tokenmill.inputs.layout import Layout
from tokenmill.job.spec import Job

MENDS = {
    "values": "the input's values are now read exactly as they were written",
    "template": "input.template now keeps the line break after a tag, and prints lists and records as JSON",
    "chats": "chats now reach the model's template with their tools, reasoning and parts as they were written",
    "answers": "with this tokenizer, an answer's text now keeps its first space",
}
_FILTERS_OF_TEXT = {"default", "d", "trim", "upper", "lower", "title", "capitalize", "replace", "truncate", "length"}


def mends(job: Job, model: ModelFiles, dataset: Dataset, schema: pa.Schema) -> dict[str, str]:
    """Those that may affect this job."""
    if job.rollout:  # 0.1.0 had none
        return {}
    layout, has_text = dataset.layout, "output_text" in schema.names or job.sampling.uses("stop")
    affects = {
        "values": dataset.has_mended_cells or any(holds_json(field) or field.metadata for field in layout.sources),
        "template": job.input.template is not None and _template_differs(job, layout),
        "chats": _chats_differ(job, layout),
        "answers": has_text and load_tokenizer(model).decodes_by_context,
    }
    return {key: sentence for key, sentence in MENDS.items() if affects[key]}


def _template_differs(job: Job, layout: Layout) -> bool:
    """Only strings and integers, printed between text that no tag trimmed, come out as they did."""
    template = job.input.template or ""
    for text in [template] if isinstance(template, str) else [message.content for message in template]:
        tree = jinja2.Environment(keep_trailing_newline=True).parse(text)
        trimmed = jinja2.Environment(keep_trailing_newline=True, trim_blocks=True, lstrip_blocks=True).parse(text)
        has_objects = tree.find((nodes.Call, nodes.List, nodes.Dict, nodes.Getattr))  # type: ignore[arg-type]
        has_none = "none" in text.lower() and tree.find((nodes.Test, nodes.Compare))  # type: ignore[arg-type]
        if tree != trimmed or has_objects or has_none:
            return True
        if any(node.name not in _FILTERS_OF_TEXT for node in tree.find_all(nodes.Filter)):
            return True
    kinds = [layout.schema.field(name).type for name in layout.prompt_columns.values()]
    return not all(kind in (pa.string(), pa.bool_(), pa.null()) or pa.types.is_integer(kind) for kind in kinds)


def _chats_differ(job: Job, layout: Layout) -> bool:
    """Only messages of a role and a string, with no tools, come out as they did."""
    if job.input.chat_options.get("tools") is not None or job.input.chat_columns:
        return True
    if layout.kind != "chat":
        return layout.kind == "json" and layout.is_text
    item = layout.schema.field(layout.prompt_column).type.value_type
    return not pa.types.is_struct(item) or {each.name: each.type for each in item} != dict.fromkeys(
        ("role", "content"), pa.string()
    )
