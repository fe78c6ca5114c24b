"""An answer is read as a message, in each family's format."""

import random

import pytest

from tokenmill.checkpoint.responses import response_parser, with_reply

# As much of each family's chat template as shows its format.
QWEN = """</think> <tool_call>\\n{"name": """
QWEN_XML = "</think> <tool_call>\\n<function="
DEEPSEEK = "</think> <｜tool▁call▁begin｜>"
DSML = "</think> <｜DSML｜ calls>"
GEMMA = "<|channel>thought <|tool_call>call:"
HARMONY = "<|channel|>analysis"

ARGUMENTS = {"code": "75001", "text": ' a, b: {"c"}\n', "n": 3, "more": [1.5, {"k": None, "b": True}]}
JSON = '{"code": "75001", "text": " a, b: {\\"c\\"}\\n", "n": 3, "more": [1.5, {"k": null, "b": true}]}'
CALL = {"type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"code": {"type": "string"}}}}}]
XML_CALL = (
    "<tool_call>\n<function=f>\n<parameter=code>\n75001\n</parameter>\n"
    '<parameter=text>\n a, b: {"c"}\n\n</parameter>\n<parameter=n>\n3\n</parameter>\n'
    "<parameter=more>\n[1.5, {'k': None, 'b': True}]\n</parameter>\n</function>\n</tool_call>\n"
)
DSML_CALL = (
    '<｜DSML｜ invoke name="f">\n<｜DSML｜ parameter name="code" string="true">75001</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="text" string="true"> a, b: {"c"}\n</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="n" string="false">3</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="more" string="false">[1.5, {"k": null, "b": true}]</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n"
)
GEMMA_CALL = (
    '<|tool_call>call:f{code:<|"|>75001<|"|>,text:<|"|> a, b: {"c"}\n<|"|>,n:3,more:[1.5,{k:None,b:true}]}<tool_call|>'
)
TURNS = {
    "qwen": (
        QWEN,
        "<think>\nHm.\n</think>\n\nSure.\n" + f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>\n' * 2,
    ),
    "qwen xml": (QWEN_XML, "<think>\nHm.\n</think>\n\nSure.\n\n" + XML_CALL * 2),
    "deepseek r1": (
        DEEPSEEK,
        "<think>\nHm.\n</think>Sure.<｜tool▁calls▁begin｜>"
        + f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{JSON}\n```<｜tool▁call▁end｜>\n" * 2
        + "<｜tool▁calls▁end｜>",
    ),
    "deepseek v3.1": (
        DEEPSEEK,
        "<think>Hm.</think>Sure.<｜tool▁calls▁begin｜>"
        + f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>" * 2
        + "<｜tool▁calls▁end｜>",
    ),
    "deepseek v4": (DSML, f"<think>Hm.</think>Sure.\n\n<｜DSML｜ calls>\n{DSML_CALL * 2}</｜DSML｜ calls>"),
    "gemma": (GEMMA, "<|channel>thought\nHm.\n<channel|>Sure." + GEMMA_CALL * 2),
}
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("family", TURNS)
def test_reasoning_text_and_calls_come_apart(family):
    template, turn = TURNS[family]
    expected = {"role": "assistant", "content": "Sure.", "reasoning_content": "Hm.", "tool_calls": [CALL, CALL]}
    assert response_parser(template).parse(turn, TOOLS) == expected


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<|channel|>final<|message|>Four.", {"content": "Four."}),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
            {"content": "Four.", "thinking": "Hm."},
        ),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fi", {"content": "", "thinking": "Hm."}),
        (f" to=functions.f<|channel|>commentary json<|message|>{JSON}", {"content": "", "tool_calls": [CALL]}),
        (
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            f"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
            {"content": "", "thinking": "Hm.\n\nWait.", "tool_calls": [CALL]},
        ),
        ('<|channel|>commentary to=functions.f<|message|>{"n": ', {"content": '{"n": '}),
        ('{"under": "a constraint"}', {"content": '{"under": "a constraint"}'}),
    ],
)
def test_gpt_oss(turn, expected):
    assert response_parser(HARMONY).parse(turn) == {"role": "assistant", **expected}


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "f", "arguments": {"n": ',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "f", "parameters": {"n": 1}}</tool_call>',
        "<tool_call>[1]</tool_call>",
        "<tool_call>" + "[" * 100_000 + "</tool_call>",
        "    indented, and about </think> and <think>\n",
    ],
    ids=lambda text: text[:50],
)
def test_what_is_no_call_stays_text(text):
    assert response_parser(QWEN).parse(text) == {"role": "assistant", "content": text}


def test_a_template_that_would_drop_the_parts_gets_them_as_text():
    turn = TURNS["qwen"][1]
    assert response_parser("{{ messages }}").parse(turn) == {"role": "assistant", "content": turn}


@pytest.mark.parametrize("family", TURNS)
def test_no_answer_makes_the_parser_fail(family):
    (template, turn), rng = TURNS[family], random.Random(0)
    parser = response_parser(template)
    for _ in range(300):
        start, stop = sorted(rng.choices(range(len(turn)), k=2))
        assert isinstance(parser.parse(turn[:start] + turn[stop:], TOOLS)["content"], str)


@pytest.mark.parametrize(
    ("begun", "prompt", "answer", "expected"),
    [
        (None, "Hi<think>\n", "Hm.</think>Four.", {"content": "Four.", "reasoning_content": "Hm."}),
        (None, "Hi<think>\n", "Hm, so", {"content": "", "reasoning_content": "Hm, so"}),
        (None, "Hi<think>\n\n</think>\n\n", "Four.", {"content": "Four."}),
        ("It is ", "Hi It is ", "four.", {"content": "It is four."}),
        ("It is ", "Hi It is", " four.", {"content": "It is four."}),
        ("<think>Hm", "Hi<think>Hm", ".</think>Four.", {"content": "Four.", "reasoning_content": "Hm."}),
    ],
)
def test_the_prompt_may_have_begun_the_turn(begun, prompt, answer, expected):
    parser, chat = response_parser(QWEN), HI + [{"role": "assistant", "content": begun}] * bool(begun)
    reply = parser.parse(parser.opening(chat, prompt) + answer)
    assert with_reply(chat, reply) == [*HI, {"role": "assistant", **expected}]


def test_reasoning_that_was_continued_is_there_once_and_whole():
    parser, chat = response_parser(QWEN), [*HI, {"role": "assistant", "reasoning": "Hm"}]
    reply = parser.parse(parser.opening(chat, "Hi<think>\nHm") + ", so.</think>Four.")
    assert with_reply(chat, reply)[1:] == [{"role": "assistant", "content": "Four.", "reasoning_content": "Hm, so."}]


def test_another_format_is_read_by_the_checkpoints_own_response_template():
    pytest.importorskip("transformers.utils.chat_parsing")
    fields = {"thinking": {"open": "[THINK]", "close": "[/THINK]"}, "content": {"close": "</s>"}}
    parser = response_parser("{{ messages }}", {"start_anchor": "[/INST]", "fields": fields})
    reply = parser.parse(parser.opening(HI, "[INST]Hi[/INST][THINK]") + "Hm.[/THINK]Four.")
    assert reply == {"role": "assistant", "content": "Four.", "thinking": "Hm."}
