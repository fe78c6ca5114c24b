"""What a job may do that its author probably does not mean. `check` and `run` both say it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from tokenmill.checkpoint.generation import model_sampling
from tokenmill.checkpoint.tokenizer import Tokenizer, load_tokenizer
from tokenmill.executors.protocol import Setup
from tokenmill.inputs.dataset import Dataset
from tokenmill.inputs.layout import Layout
from tokenmill.inputs.template import variable_name
from tokenmill.job.spec import Job
from tokenmill.rows.cells import cell_values

_ROWS_LOOKED_AT = 64


def job_warnings(job: Job, dataset: Dataset, setup: Setup) -> Iterator[str]:
    sampling, model, layout = setup.sampling, setup.model, dataset.layout
    generates = sampling.max_tokens > 0
    has_chosen = any(map(sampling.uses, ("temperature", "top_k", "top_p", "min_p", "beam_width")))
    if generates and not has_chosen and (asked := model_sampling(model)).get("temperature"):
        yield (
            f"Decoding is greedy, but the model's generation_config.json asks for sampling: {json.dumps(asked)}. "
            "Set sampling.from_model: true to take that, or sampling.temperature: 0 to stay greedy."
        )
    if not generates or layout.kind in ("openai", "rollout") or not layout.is_text:
        return
    if not (tokenizer := load_tokenizer(model)).chat_template:
        return
    head = pa.table(next(dataset.batches()).slice(0, _ROWS_LOOKED_AT))
    if (texts := _plain_texts(job, layout, head)) and not _is_rendered("".join(texts), tokenizer):
        yield (
            "The prompts are plain text, so the model's chat template is not applied, and it will continue them "
            f"rather than answer. For a chat, {_as_chat(job, layout)}."
        )


def _plain_texts(job: Job, layout: Layout, head: pa.Table) -> list[str]:
    """What the first prompts are made of, unless they are chats."""
    if isinstance(job.input.template, tuple) or layout.is_prompt_a_list:
        return []
    cells = [job.input.template, *(cell for name in layout.prompt_columns.values() for cell in cell_values(head, name))]
    return [cell for cell in cells if isinstance(cell, str)]


def _is_rendered(text: str, tokenizer: Tokenizer) -> bool:
    """Whether it has the first mark that the chat template puts after a question, such as `<|im_end|>`."""
    with suppress(Exception):  # a template can raise whatever Python can
        closing = tokenizer.render_chat([{"role": "user", "content": "The question"}]).rpartition("The question")[2]
        mark = re.search(r"<[^>]*>|\[[^\]]*\]|\S+", closing)
        return mark is not None and mark[0] in text
    return True  # so a chat would fail


def _as_chat(job: Job, layout: Layout) -> str:
    if job.input.template is not None:
        return "write input.template as a list, with its text as the content of a message whose role is user"
    name = next(iter(layout.prompt_columns))
    variable = variable_name(name) if name in layout.sources.names else name
    instead = " in place of input.column" if job.input.column else ""
    return f'set input.template: [{{role: user, content: "{{{{ {variable} }}}}"}}]{instead}'
