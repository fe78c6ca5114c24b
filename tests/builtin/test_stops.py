"""An answer ends with the token that completes its first stop."""

import numpy as np
import pytest

from support.builtin import answers, complete, make_setup, random_prompts
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.builtin.decoding.stops import Stops

PROMPTS = random_prompts(1)
ENDLESS = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def endless(tiny_model):
    return answers(complete(tiny_model, PROMPTS, ENDLESS)[0])[0]


def ending(model, options, **engine):
    ((line,), _) = complete(model, PROMPTS, ENDLESS | options, **engine)
    return line["output_ids"], line["finish_reason"]


def test_each_eos_id_ends_an_answer_unless_it_is_ignored(tiny_model, endless):
    eos_ids, length = [endless[30], endless[9]], min(endless.index(endless[30]), endless.index(endless[9])) + 1
    assert ending(tiny_model, {"ignore_eos": False}, eos_ids=eos_ids) == (endless[:length], "stop")
    assert ending(tiny_model, {}, eos_ids=eos_ids) == (endless, "length")


def test_stop_ids_and_sequences(tiny_model, endless):
    length = endless.index(endless[9]) + 1
    assert ending(tiny_model, {"stop_ids": [endless[9], 10**6]}) == (endless[:length], "stop")
    assert ending(tiny_model, {"stop_ids": [endless[9]], "max_tokens": length}) == (endless[:length], "stop")
    assert ending(tiny_model, {"stop_sequences": [endless[20:24]]}) == (endless[:24], "stop")
    assert ending(tiny_model, {"stop_sequences": [[PROMPTS[0][-1], endless[0]]]}) == (endless, "length")


def test_stop_strings_of_rows_wherever_the_token_boundaries_fall(tiny_model, endless):
    tokenizer = load_tokenizer(make_setup(tiny_model).model)
    texts = tokenizer.decode([endless[:length] for length in range(len(endless) + 1)])
    pieces = {texts[-1][start : start + size] for start in range(len(texts[-1])) for size in (1, 2, 5)}
    strings = sorted(piece for piece in pieces if "\N{REPLACEMENT CHARACTER}" not in piece)
    assert len(strings) > 30
    lines, _ = complete(tiny_model, PROMPTS * len(strings), ENDLESS, [{"stop": string} for string in strings])
    for string, line in zip(strings, lines, strict=True):
        length = next(length for length, text in enumerate(texts) if string in text)
        assert (line["output_ids"], line["finish_reason"]) == (endless[:length], "stop"), string


@pytest.mark.parametrize("string", ["é", "né", "日本", "本.", "🙂", " ba", "a ", "</s>", "\n\n"])
def test_stop_strings_whose_characters_span_tokens(tiny_model, string):
    setup = make_setup(tiny_model, {"stop": string, "ignore_eos": True})
    tokenizer, stops = load_tokenizer(setup.model), Stops(setup.model, 384)
    stops.expect(setup.sampling)
    tokens = np.array(tokenizer.encode([f"ko 語{string}ko"])[0], np.int32)
    prefixes = [tokens[:length] for length in range(1, len(tokens) + 1)]
    found = next(prefix for prefix in prefixes if stops.may_stop[prefix[-1]] and stops.ends(setup.sampling, prefix))
    assert string in tokenizer.decode([found.tolist()])[0]
    assert string not in tokenizer.decode([found[:-1].tolist()])[0]
