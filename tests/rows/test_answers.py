"""The prompt's text and `output_text` add up to the whole text, also with a SentencePiece tokenizer."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from support.data import make_job, run_table, write_parquet
from support.jobs import write_bare_model
from tokenmill.api.tokens import TokenStream
from tokenmill.checkpoint.locate import locate_model
from tokenmill.checkpoint.tokenizer import load_tokenizer
from tokenmill.executors.stops import find_stop
from tokenmill.inputs.dataset import open_dataset
from tokenmill.job.engine import Engine
from tokenmill.job.sampling import Sampling
from tokenmill.rows.finish import result_schema
from tokenmill.store.mends import mends

PIECES = ["<unk>", "<s>", "</s>", "<eot>", "▁", "▁▁▁", "▁yes", "a", "x", ":", *(f"<0x{n:02X}>" for n in range(256))]


def ids_of(*pieces):
    """Anything that is not a piece is spelt in bytes."""
    spelt = ([piece] if piece in PIECES else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [PIECES.index(piece) for run in spelt for piece in run]


@pytest.fixture(params=["Llama 2's way", "Metaspace"])
def model(tmp_path, request):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1) for piece in PIECES], 0, byte_fallback=True))
    if request.param == "Metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first")])
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(PIECES[:4])
    folder = write_bare_model(tmp_path / "model")
    backend.save(str(folder / "tokenizer.json"))
    return folder


def locate(model, **settings):
    return locate_model(Engine(model=str(model), weights="random", **settings))


@pytest.fixture
def finish(tmp_path, model):
    def results(*answers, **sections):
        path = write_parquet(tmp_path / "a.parquet", {"prompt": ["x:"] * len(answers)})
        job = make_job(path, model, engine={"weights": "random"}, **sections)
        return run_table(job, lambda request: [{"output_ids": answers[request.row], "finish_reason": "length"}])

    return results


def test_an_answer_keeps_its_first_space(finish):
    answers = [ids_of("▁▁▁", "▁yes"), ids_of("▁yes"), ids_of("a"), []]
    assert finish(*answers)["output_text"].to_pylist() == ["    yes", " yes", "a", ""]


def test_a_folder_with_the_old_texts_is_not_resumed(tmp_path, model):
    job = make_job(write_parquet(tmp_path / "a.parquet", {"input_ids": [[5]]}), model, output={"text": True})
    dataset = open_dataset(job)
    schema = result_schema(job, dataset.layout)
    assert list(mends(job, locate(model), dataset, schema)) == ["answers"]
    assert not mends(job, locate(model), dataset, schema.remove(schema.get_field_index("output_text")))


def test_a_cut_character_costs_only_itself(finish):
    answers = [ids_of("猫", "가", "😀")[:-2], [*ids_of("猫")[:1], *ids_of("é", "x", "é")]]
    assert finish(*answers)["output_text"].to_pylist() == ["猫가\ufffd", "\ufffdéxé"]


def test_a_stop_may_start_with_the_first_space(finish, model):
    ids = ids_of("▁yes", "a")
    (result,) = finish(ids, sampling={"stop": " yes"}).to_pylist()
    assert (result["output_text"], result["output_ids"], result["finish_reason"]) == ("", [], "stop")
    assert find_stop(ids[:1], 0, Sampling(stop=" yes"), locate(model)) == 1


def test_random_answers_add_up_to_the_whole_text_and_so_do_their_streams(finish, model):
    rng, tokenizer = random.Random(0), load_tokenizer(locate(model))
    answers = [ids_of(*rng.choices([*PIECES[3:10], "\n", "é", "😀"], k=6))[: rng.randrange(12)] for _ in range(200)]
    texts = finish(*answers)["output_text"].to_pylist()
    assert finish(*answers, output={"include_prompt": True})["output_text"].to_pylist() == [
        f"x:{text}" for text in texts
    ]
    for ids, text in zip(answers, texts, strict=True):
        spelt = (bytes([id_ - 10]) if id_ >= 10 else PIECES[id_].replace("▁", " ").encode() for id_ in ids)
        assert text == b"".join(spelt).decode(errors="replace")
        stream = TokenStream(0, 0, Sampling(), (), tokenizer)
        assert "".join(piece.text for id_ in ids if (piece := stream.advance([id_]))) == text.rstrip("\ufffd")


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": "<eot>"},
        {"extra_special_tokens": {"eot_token": "<eot>"}},
        {"chat_template": "{% for m in messages %}<s>{{ m.content }} <eot>\n{% endfor %}"},
    ],
)
def test_an_end_of_turn_that_only_the_tokenizer_names_ends_the_answer(model, config):
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert (locate(model).eos_ids, locate(model, eos_ids=2).eos_ids) == (tuple(ids_of("</s>", "<eot>")), (2,))
