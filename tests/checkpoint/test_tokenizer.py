import json
import shutil
import subprocess
import sys

import jinja2
import pytest

from support.jobs import environment
from support.models import SMOLLM
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.messages import BadChat
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.job.engine import Engine

TEXTS = ["Hello, world .", " leading space\n\n\ttabs ", "naïve 😀 日本語", "a </s> b <|im_end|> c", "1234567"]
USER, ASSISTANT = {"role": "user", "content": "Héllo  there"}, {"role": "assistant", "content": "Well,"}


def ours_and_theirs(name):
    import transformers

    model = locate_model(Engine(model=str(name)), weights=False)
    return load_tokenizer(model), transformers.AutoTokenizer.from_pretrained(model.folder)


@pytest.mark.parametrize("name", ["tiny", SMOLLM])
def test_it_agrees_with_transformers(name, tiny_model):
    ours, theirs = ours_and_theirs(tiny_model if name == "tiny" else name)
    ids = ours.encode(TEXTS)
    assert ids == theirs(TEXTS)["input_ids"]
    assert ours.decode(ids) == theirs.batch_decode(ids, clean_up_tokenization_spaces=False)
    for chat, generate, options in [
        ([USER], True, {"add_generation_prompt": True}),
        ([{"role": "system", "content": "Be brief."}, USER, ASSISTANT, USER], True, {"add_generation_prompt": True}),
        ([USER, ASSISTANT], True, {"continue_final_message": True}),
        ([USER, ASSISTANT], False, {}),
    ]:
        expected = theirs.apply_chat_template(chat, return_dict=True, **options)["input_ids"]
        assert ours.encode([ours.render_chat(chat, generate=generate)], is_chat=True) == [expected]


TRICKY_TEMPLATE = """
{%- set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "skipped" %}{% continue %}{% endif %}
    {% if message.role == "robot" %}{{ raise_exception("no robots") }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ message.tool_calls | tojson(indent=1) if message.tool_calls }}
    {% generation %}[{{ message.content STRIP }}]{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ state.turns }} {{ tools is none }} {{ strftime_now("%C") }} {{ add_generation_prompt }}
"""


@pytest.mark.parametrize("strip", ["", "| trim"])
def test_all_that_chat_templates_may_use(tiny_model, tmp_path, strip):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TRICKY_TEMPLATE.replace("STRIP", strip))
    ours, theirs = ours_and_theirs(folder)
    chat = [ASSISTANT | {"tool_calls": [{"b": "<é>", "a": 1}]}, {"role": "skipped", "content": ""}, USER]
    assert ours.render_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    chat.append({"role": "assistant", "content": "So: "})
    assert ours.render_chat(chat) == theirs.apply_chat_template(chat, continue_final_message=True, tokenize=False)
    with pytest.raises(jinja2.TemplateError, match="no robots"):
        ours.render_chat([{"role": "robot", "content": ""}])


def test_content_in_parts_is_its_text(tiny_model):
    tokenizer = load_tokenizer(locate_model(Engine(model=str(tiny_model))))
    parts = [{"type": "text", "text": text} for text in USER["content"].partition(" ")]
    assert tokenizer.render_chat([USER | {"content": parts}]) == tokenizer.render_chat([USER])
    with pytest.raises(BadChat, match="not text"):
        tokenizer.render_chat([USER | {"content": [{"type": "image"}]}])


def test_there_is_exactly_one_bos(tiny_model):
    tokenizer = load_tokenizer(locate_model(Engine(model=str(tiny_model))))
    rows = tokenizer.encode(["ba", "<s>ba"]) + tokenizer.encode([tokenizer.render_chat([USER])], is_chat=True)
    assert [(ids[0], ids.count(1)) for ids in rows] == [(1, 1)] * 3


def test_settings_kept_beside_tokenizer_json(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    backend = json.loads((folder / "tokenizer.json").read_text())
    backend["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {"384": {"content": "<think>", "special": True, "normalized": False}}
    config["chat_template"] = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ mood }}"}]
    config["chat_template"][1]["template"] += " {{ messages[0].content }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = ours_and_theirs(folder)
    assert ours.encode(["a long <think> text"]) == theirs(["a long <think> text"])["input_ids"]
    assert ours.render_chat([USER], mood="calm") == "calm Héllo  there"


def test_a_folder_without_tokenizer_json_is_converted(tmp_path):
    source = locate_model(Engine(model=SMOLLM), weights=False).folder
    folder = shutil.copytree(
        source, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json", "*.safetensors")
    )
    ours, theirs = ours_and_theirs(folder)
    assert ours.encode(TEXTS) == theirs(TEXTS)["input_ids"]
    assert ours.render_chat([USER]) == theirs.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)


def test_torch_stays_out(tiny_model):
    script = f"""
import sys
from tokenmill.inputs import dataset
from tokenmill.rows import finish, plan, prepare
from tokenmill.job.engine import Engine
from tokenmill.checkpoint import locate, tokenizer
tokenizer.load_tokenizer(locate.locate_model(Engine(model={str(tiny_model)!r}))).render_chat([{USER!r}])
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
