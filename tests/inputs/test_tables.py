"""CSV, TSV and plain text: a cell keeps its characters, and a line is never lost to a quote or taken for a header."""

import csv
import random

import pytest

from support.data import make_job, prompts_of, read_input, texts_of, write_parquet
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset

STRAY = 'id\tprompt\n1\t"Stop, he said\n2\tplain\n3\ta 12"\n4\tlast\n'
STRAY_PROMPTS = ['"Stop, he said', "plain", 'a 12"', "last"]


@pytest.fixture
def read(tmp_path):
    def prompts(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode())
        return [row.get("prompt", row.get("text")) for row in read_input(tmp_path / name, input=settings)]

    return prompts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_random_cells_keep_their_characters(tmp_path, name, delimiter, quoting):
    rng, pieces = random.Random(0), ["ba", " ", '"', ",", ";", "\t", "\n", "\r\n", "\r", "\\", "é", "\u2028", "07"]
    for _ in range(40):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(rng.randint(1, 5))]
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("id", "prompt"), *enumerate(texts)])
        assert [row["prompt"] for row in read_input(tmp_path / name)] == texts


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (STRAY, STRAY_PROMPTS),
        ('id\tprompt\n1\t"Go" he said\n', ['"Go" he said']),
        ('id\tprompt\n1\t"Go"\n2\t"a, b"\n', ['"Go"', '"a, b"']),
        ('id\tprompt\n1\t"never closed\n2\tb\n', ['"never closed', "b"]),
        ('id\tprompt\n1\t"a, b"\n', ["a, b"]),
        ('id\tprompt\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ('"id"\t"prompt"\n1\t"Go"\n', ["Go"]),
    ],
)
def test_a_tsv_may_have_no_quoting(read, content, prompts):
    assert read("a.tsv", content) == prompts


def test_a_stray_quote_never_joins_rows_silently(read, caplog):
    content = STRAY.replace("Stop,", "Stop").replace("\t", ",")
    for each in (content, STRAY.replace("\t", ","), 'prompt,n\n"Stop,1\nplain,2\na 12",3\n'):
        with pytest.raises(InvalidJob, match="a quote joins lines 2 to 4 into one row, but each looks like a row"):
            read("a.csv", each)
    assert read("a.csv", content, quoted=False) == ['"Stop he said', *STRAY_PROMPTS[1:]]
    assert read("a.csv", content, quoted=True) == ["Stop he said\n2,plain\n3,a 12", "last"]
    assert read("a.csv", 'name,prompt\nal,"Dear Bo\nthanks, Al"\n') == ["Dear Bo\nthanks, Al"]
    assert read("a.csv", 'prompt,n\n"Well, why?\nAnswer:",1\n') == ["Well, why?\nAnswer:"]
    assert read("a.csv", 'prompt\n"a\n\nb"\n') == ["a\n\nb"] and not caplog.text
    assert read("a.csv", 'prompt\n"a\nb"\n') == ["a\nb"] and "a quote joins lines 2 to 3" in caplog.text


def test_excels_separator_line(read):
    assert read("a.csv", "\ufeffsep=|\r\nid|prompt\r\n1|a, b; c\r\n") == ["a, b; c"]
    with pytest.raises(InvalidJob, match="line 4: 3 cells"):
        read("a.csv", "sep=;\nid;prompt\n1;a\n2;b;c\n")


def test_a_table_without_a_header(read, tmp_path):
    for content in ("What is 0+1?,1,1\nWhat is 1+1?,1,2\n", "What is 0+1?,0,1\nWhat is 1+1?,1,2\n"):
        for settings in ({}, {"column": "question"}, {"template": "{{ question }}"}):
            with pytest.raises(InvalidJob, match=r"no header line, add one or list its columns in input\.names"):
                read("a.csv", content, **settings)
        assert read("a.csv", content, names=["prompt", "a", "b"]) == ["What is 0+1?", "What is 1+1?"]
    assert read("a.csv", "1,2\n3,4\n", names=["prompt", "n"]) == ["1", "3"]
    assert read("a.csv", "prompt,n\nba,2\n", names=["prompt", "n"]) == ["ba"]
    assert read("a.tsv", "Well, yes\n", names="prompt") == ["Well, yes"]
    with pytest.raises(InvalidJob, match=r"line 1: 3 cells, but input\.names has 2"):
        read("a.csv", "a,b,c\n", names=["prompt", "n"])
    with pytest.raises(InvalidJob, match="for CSV and TSV"):
        read("a.jsonl", '{"a": "b"}', names=["prompt"])


def test_a_text_file_has_one_prompt_a_line(read, tmp_path):
    assert read("a.txt", '\ufeff"Name a fruit.\r\n\r\n  12, please \n007') == ['"Name a fruit.', "  12, please ", "007"]
    assert len(read_input(tmp_path)) == 3
    write_parquet(tmp_path / "b.parquet", {"input_ids": [[5]]})
    assert [file.name for file in open_dataset(make_job(tmp_path)).files] == ["b.parquet"]
    with pytest.raises(InvalidJob, match=r"set input\.format: txt"):
        read("c.csv", "Name a fruit.\nWell, do\n")
    assert read("c.csv", "Name a fruit.\nWell, do\n", format="txt") == ["Name a fruit.", "Well, do"]


def test_chats_that_pandas_wrote_to_csv(tmp_path, tiny_model):
    import pandas as pd

    chat = [{"role": "system", "content": "it's {a}\n {b}", "name": None}, {"role": "user", "content": 'é "ba"'}]
    frame, expected = pd.DataFrame({"messages": [chat]}), ['<s>system: it\'s {a}\n {b}\nuser: é "ba"\nassistant:']
    frame.to_parquet(tmp_path / "a.parquet")
    for table in (frame, pd.read_parquet(tmp_path / "a.parquet")):  # the second holds NumPy arrays
        table.to_csv(tmp_path / "a.csv")
        assert texts_of(tmp_path / "a.csv", tiny_model) == expected
    frame.rename(columns={"messages": "prompt"}).to_csv(tmp_path / "b.csv")
    with pytest.raises(InvalidJob, match="call the column input_ids or messages"):
        read_input(tmp_path / "b.csv")
    (tmp_path / "c.csv").write_text('input_ids\n[5 6 ... 7]\n"[5, ..., 7]"\n"[5, 7]"\n')
    assert prompts_of(tmp_path / "c.csv", tiny_model) == ["bad_prompt", "bad_prompt", [5, 7]]
