"""Every constrained answer that finished is valid, even from a model that knows nothing."""

import json
import re

import jsonschema
import pytest

from support.builtin import complete, make_setup, random_prompts
from support.models import TINY_EOS_ID, TINY_VOCAB_SIZE, save_tiny_model
from tokenmill.checkpoint.tokenizer import load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"enum": ["good", "bad"]},
        "score": {"type": "integer", "minimum": 1, "maximum": 10},
        "why": {"type": "string", "maxLength": 12},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["label", "score", "why"],
    "additionalProperties": False,
}
PATTERN = r"^(ba|ko)+/\d{2,4}é?$"
CHOICES = ["yes", "yes, but", 'say "no"\n', "a|b\\", "日本", "<s>"]
IS_VALID = {
    "json_schema": lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
    "regex": lambda text: re.fullmatch(PATTERN, text, re.ASCII),
    "choices": lambda text: text in CHOICES,
}
CONSTRAINTS = {"json_schema": SCHEMA, "regex": PATTERN, "choices": CHOICES}
SAMPLED = {"max_tokens": 120, "temperature": 1.5, "n": 16}


def texts(model, lines, eos_ids=(TINY_EOS_ID,)):
    rows = [line["output_ids"][: -1 if line["output_ids"][-1] in eos_ids else None] for line in lines]
    return load_tokenizer(make_setup(model).model).decode(rows)


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_finished_answers_are_valid(tiny_model, kind):
    lines, _ = complete(tiny_model, random_prompts(4), {**SAMPLED, kind: CONSTRAINTS[kind]})
    assert {line["finish_reason"] for line in lines} == {"stop"}
    assert [text for text in texts(tiny_model, lines) if not IS_VALID[kind](text)] == []
    assert len(set(texts(tiny_model, lines))) >= 4


def test_preemption_keeps_each_answers_place_in_its_grammar(tiny_model):
    # Short answers first teach the scheduler to hope for too much.
    prompts, sampling = random_prompts(4, longest=10), {**SAMPLED, "columns": {"json_schema": "schema"}}
    options = [{"choices": ["a"]}] * 3 + [{"json_schema": SCHEMA}]
    lines, counters = complete(tiny_model, prompts, sampling, options, kv_tokens=256)
    assert counters["preemptions"] > 0
    assert all(map(IS_VALID["json_schema"], texts(tiny_model, lines[48:])))


def test_only_an_answer_that_was_cut_off_is_marked_length(tiny_model):
    options = [{"json_schema": SCHEMA, "max_tokens": 9}, {"choices": ["7", "8"], "max_tokens": 1}]
    lines, _ = complete(tiny_model, random_prompts(2), {"columns": {"choices": "choices"}}, options)
    assert [(len(line["output_ids"]), line["finish_reason"]) for line in lines] == [(9, "length"), (1, "stop")]


def test_a_padded_vocabulary_and_a_second_eos(tmp_path):
    model, eos_ids = save_tiny_model(tmp_path, vocab_size=TINY_VOCAB_SIZE + 37), (TINY_EOS_ID, 0)
    lines, _ = complete(model, random_prompts(2), {**SAMPLED, "regex": PATTERN}, eos_ids=eos_ids)
    assert {line["output_ids"][-1] for line in lines} == set(eos_ids)
    assert all(map(IS_VALID["regex"], texts(model, lines, eos_ids)))


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        ({"regex": "(a"}, "bad_option", "regex cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "bad_option", "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "bad_option", "json_schema"),
        ({"regex": "a.b", "stop": "."}, "bad_option", "stop: remove it"),
        ({"choices": ["a"], "min_tokens": 5}, "no_token", "min_tokens and the constraint"),
    ],
    ids=str,
)
def test_a_bad_constraint_fails_its_row_alone(tiny_model, bad, code, cause):
    sampling = {"max_tokens": 20, "columns": {"regex": "pattern"}}
    (failed, *others), _ = complete(tiny_model, random_prompts(3), sampling, [bad, {"choices": ["ko"]}, None])
    assert failed["error_code"] == code
    assert cause in failed["error"]
    assert texts(tiny_model, others)[0] == "ko"
    assert (
        others[1]["output_ids"] == complete(tiny_model, random_prompts(3)[2:], {"max_tokens": 20})[0][0]["output_ids"]
    )
