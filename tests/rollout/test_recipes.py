"""The jobs in jobs/recipes run as they are, and the manual shows their code."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support.jobs import read_stats, tokenmill
from support.models import SMOLLM
from tokenmill import export_results, read_results
from tokenmill.checkpoint.locate import locate_model
from tokenmill.job.engine import Engine

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "jobs/recipes"
QWEN_LIKE_TEMPLATE = """
{%- if tools %}Call {{ tools | tojson }} as <tool_call>\n{"name": ...}\n</tool_call>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"""


def run(name, tmp_path, *settings):
    settings = [f"--set={each}" for each in (f"output.path={tmp_path}/out", "input.limit=2", *settings)]
    tokenmill("run", RECIPES / f"{name}.yaml", *settings, timeout=500)
    results = list(read_results(tmp_path / "out"))
    assert results and not any(result.error for result in results)
    return results


def roles(result):
    return [message["role"] for message in result.record["messages"]]


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_the_manual_shows_the_code_as_it_is(page):
    files = "".join(path.read_text() for path in sorted(RECIPES.glob("*.*")))
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks and [part for block in blocks for part in block.split("\n\n\n") if part not in files] == []


def test_native_tools(tmp_path):
    (model := tmp_path / "model").mkdir()
    for file in locate_model(Engine(model=SMOLLM), weights=False).folder.glob("*.json"):
        shutil.copy(file, model)
    (model / "chat_template.jinja").write_text(QWEN_LIKE_TEMPLATE)
    result, _ = run("native-tools", tmp_path, f"engine.model={model}", "engine.backend=support.tool_caller:ToolCaller")
    _, call, value, answer = result.record["messages"]
    assert call["tool_calls"][0]["function"] == {"name": "multiply", "arguments": {"numbers": [6, 4]}}
    assert (value, answer) == ({"role": "tool", "content": "24"}, {"role": "assistant", "content": "It is 24."})


@pytest.mark.slow
def test_rejection_sampling(tmp_path):
    results = run("rejection-sampling", tmp_path)
    export_results(tmp_path / "out", tmp_path / "sft.jsonl", style="sft")
    lines = list(map(json.loads, (tmp_path / "sft.jsonl").read_text().splitlines()))
    assert lines == [{"messages": result.record["messages"]} for result in results]
    for result in results:
        assert str(result.source["answer"]) in result.record["messages"][1]["content"]
        assert result.num_calls == result.record["rounds"]


@pytest.mark.slow
def test_judge(tmp_path):
    first, *_ = results = run("judge", tmp_path)
    assert first.num_calls > 1 and len({result.record["explanation"] for result in results}) == len(results)


@pytest.mark.slow
def test_conversation(tmp_path):
    assert [roles(result) for result in run("conversation", tmp_path)] == [["user", "assistant"] * 3] * 2
    stats = read_stats(tmp_path / "out")
    assert stats["reused_tokens"] > stats["prompt_tokens"] / 3


@pytest.mark.slow
def test_tool_loop(tmp_path):
    for result in run("tool-loop", tmp_path):
        assert roles(result)[:4] == ["system", "user", "assistant", "user"]
        assert re.fullmatch(r"Result: -?\d+", result.record["messages"][3]["content"])


@pytest.mark.slow
def test_thinking_budget(tmp_path):
    for result in run("thinking-budget", tmp_path):
        assert result.record["reasoning"] and result.num_output_tokens <= result.source["budget"] + 32


@pytest.mark.slow
def test_distillation(tmp_path):
    for result in run("distillation", tmp_path):
        assert result.output_text.startswith(result.source["response"])
        assert [len(ids) for ids in result.top_ids] == [8] * len(result.output_ids)


@pytest.mark.slow
def test_multiple_choice(tmp_path):
    assert [result.record["chosen"] for result in run("multiple-choice", tmp_path)] == ["Paris", "Honey"]
