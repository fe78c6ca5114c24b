"""Numbers, nulls, key order and nesting reach the template, the model and the export as they were written."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import make_job, prompts_of, run_table, texts_of, write_lines, write_parquet
from support.jobs import tokenmill, write_job
from tokenmill import read_results
from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import describe_type, python_rows
from tokenmill.inputs.dataset import open_dataset

SCALARS = [None, True, False, 0, -3, 2**53 + 1, 2**70, 0.5, 3.0, -0.0, 1e300, "", "3", "null", 'é "😀"\r\n', "\ud83d"]
KEYS = ["a", "b", "items", "", "x.y", "é"]


def value_maker(rng, depth=0):
    """Values that mostly share a shape, as a real column's do, so that Arrow's types are tried as well as JSON."""
    kind = rng.choice(["scalar", "list", "record"] if depth < 3 else ["scalar"])
    if kind == "scalar":
        pool = rng.sample(SCALARS, rng.choice([1, 1, 2, 3]))
        return lambda: rng.choice(pool)
    if kind == "list":
        item = value_maker(rng, depth + 1)
        return lambda: [item() for _ in range(rng.randrange(3))]
    members, is_steady = {key: value_maker(rng, depth + 1) for key in rng.sample(KEYS, 2)}, rng.random() < 0.7
    return lambda: {key: members[key]() for key in (members if is_steady else rng.sample([*members], rng.randrange(3)))}


def random_rows(seed, num_rows, num_columns):
    rng = random.Random(seed)
    makers = {f"c{index}": value_maker(rng) for index in range(num_columns)}
    makers["mixed"] = lambda: rng.choice([1, 0.5, None])
    rows = [{name: make() if rng.random() < 0.9 else None for name, make in makers.items()} for _ in range(num_rows)]
    return [{"input_ids": [5, 6 + index], **row} for index, row in enumerate(rows)]


def written(values):
    """Unlike ==, this tells 3 from 3.0 and 1 from true, and one order of keys from another."""
    return [json.dumps(value) for value in values]


def test_random_rows_come_back_unchanged_through_run_and_export(tmp_path):
    rows = random_rows(0, num_rows=60, num_columns=150)
    write_lines(tmp_path / "in/a.jsonl", rows[:2])
    write_lines(tmp_path / "in/b.jsonl", rows[2:])
    tokenmill("run", write_job(tmp_path, input={"path": "in", "window_mb": 0.05}))
    tokenmill("export", tmp_path / "out", tmp_path / "all.jsonl")
    exported = map(json.loads, (tmp_path / "all.jsonl").read_bytes().splitlines())
    assert written({name: line[name] for name in rows[0]} for line in exported) == written(rows)

    results = read_results(tmp_path / "out")
    assert written(result.source for result in results) == written(rows)
    kinds = [results.schema.field(name).type for name in rows[0]]
    assert kinds.count(pa.json_()) > 20 and sum(kind.num_fields > 0 for kind in kinds) > 10

    chained = open_dataset(make_job(tmp_path / "out", input={"column": "input_ids"}))
    lines = sorted((line for each in chained.windows() for line in python_rows(each)), key=lambda x: x["source_row"])
    assert written({name: line[name] for name in rows[0]} for line in lines) == written(rows)


@pytest.mark.parametrize("seed", range(1, 6))
def test_random_values_reach_the_template_unchanged(tmp_path, tiny_model, monkeypatch, seed):
    monkeypatch.setattr("tokenmill.inputs.formats.records.BATCH_BYTES", 500)
    rows = json.loads(json.dumps(random_rows(seed, num_rows=12, num_columns=8)).replace('"\\ud83d"', '"x"'))
    path = write_lines(tmp_path / "a.jsonl", rows)
    template = "".join(f"{{{{ {name} | tojson }}}};" for name in rows[0])
    expected = ["<s>" + "".join(f"{json.dumps(value, ensure_ascii=False)};" for value in row.values()) for row in rows]
    assert texts_of(path, tiny_model, input={"template": template}) == expected


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, None, 2**60], pa.int64()),
        ([1.0, 0.5], pa.float64()),
        ([1, 0.5], pa.float64()),
        ([1, 0.5, 2.0], pa.json_()),
        ([float("nan"), "a"], pa.string()),
        ([[], [1]], pa.list_(pa.int64())),
        ([{"a": 1, "b": None}, {"a": None, "b": "x"}], pa.struct({"a": pa.int64(), "b": pa.string()})),
        ([{"a": 1, "b": 2}, {"b": 2, "a": 1}], pa.json_()),
        ([{"a": 1}, {"b": 1}], pa.json_()),
        ([{}], pa.json_()),
    ],
)
def test_a_column_is_json_only_where_no_plain_type_would_do(tmp_path, values, kind):
    path = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5], "value": value} for value in values])
    assert open_dataset(make_job(path)).layout.schema.field("value").type == kind


def test_floats_among_which_a_new_file_puts_integers_are_another_type(tmp_path):
    def described(*values):
        path = write_lines(tmp_path / "a.jsonl", [{"input_ids": [5], "value": value} for value in values])
        return describe_type(open_dataset(make_job(path)).layout.schema.field("value"))

    assert (described(0.5), described(0.5, 1)) == ("double", "double with integers")


def test_json_types_are_read_as_their_values_and_open_everywhere(tmp_path, tiny_model):
    import datasets
    import duckdb
    import pandas as pd
    import polars as pl

    chats = [[{"role": "user", "content": "ba"}], [{"content": "de", "role": "user", "name": "x"}]]
    metas = [{"b": 3, "a": None}, [2.5]]
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "meta": datasets.Json()})
    saved = datasets.Dataset.from_dict({"messages": chats, "meta": metas}, features)
    saved.to_parquet(tmp_path / "datasets.parquet")
    saved.save_to_disk(tmp_path / "saved")
    texts = pa.table({"messages": written(chats), "meta": written(metas)})
    duckdb.from_arrow(texts).select("messages::JSON messages, meta::JSON meta").to_parquet(f"{tmp_path}/duck.parquet")
    for name in ("datasets.parquet", "saved", "duck.parquet"):
        assert texts_of(tmp_path / name, tiny_model) == ["<s>user: ba\nassistant:", "<s>user: de\nassistant:"]
        results = run_table(make_job(tmp_path / name, tiny_model))
        assert written(python_rows(results.select(["messages", "meta"]))) == written(
            {"messages": chat, "meta": meta} for chat, meta in zip(chats, metas, strict=True)
        )

    pq.write_table(results, part := str(tmp_path / "part.parquet"))
    assert list(datasets.Dataset.from_parquet(part, cache_dir=str(tmp_path / "cache"))["meta"]) == metas
    assert duckdb.read_parquet(part).select("meta->>'b'").fetchall() == [("3",), (None,)]
    for column in (pd.read_parquet(part)["meta"], pl.read_parquet(part)["meta"]):
        assert list(map(json.loads, column)) == metas


def test_parquet_maps_are_records_and_a_member_may_be_null_in_every_row(tmp_path, tiny_model):
    chat = [{"role": "user", "content": "ba", "name": None}] * 3
    message = pa.struct({"role": pa.large_string(), "content": pa.large_string(), "name": pa.null()})
    sizes = pa.array([[("b", 1), ("a", None)]], pa.map_(pa.string(), pa.int8()))
    path = write_parquet(tmp_path / "a.parquet", {"messages": pa.array([chat], pa.large_list(message)), "sizes": sizes})
    assert run_table(make_job(path, tiny_model))["messages"].to_pylist() == [chat]
    assert texts_of(path, tiny_model, input={"template": "{{ sizes }} {{ sizes.b }}"}) == ['<s>{"b": 1, "a": null} 1']


@pytest.mark.parametrize("other", [{}, {"note": "makes the records differ"}])
def test_a_mask_is_found_beside_nested_ids(tmp_path, tiny_model, other):
    inputs = [{"input_ids": [0, 5], "attention_mask": [0, 1]}, {"input_ids": [6, 0], "attention_mask": [1, 0], **other}]
    path = write_lines(tmp_path / "a.jsonl", [{"inputs": each} for each in inputs])
    assert prompts_of(path, tiny_model, input={"column": "inputs.input_ids"}) == [[5], [6]]


def test_json_beside_parquet_keeps_the_values_of_both(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"input_ids": pa.array([[5]], pa.list_(pa.int32())), "meta": [{"n": 1}]})
    write_lines(tmp_path / "b.jsonl", [{"input_ids": [6], "meta": meta} for meta in ({"n": 2.5}, "x")])
    (window,) = open_dataset(make_job([tmp_path / "a.parquet", tmp_path / "b.jsonl"])).windows()
    assert written(row["meta"] for row in python_rows(window)) == ['{"n": 1}', '{"n": 2.5}', '"x"']


@pytest.mark.parametrize("name", ["alike.jsonl", "unlike.jsonl", "a.parquet"])
def test_a_dotted_path_reaches_into_records(tmp_path, tiny_model, name):
    bodies = [{"messages": [{"role": "user", "content": text}], "budget": 2} for text in ("ba", "de")]
    bodies[1] |= {"budget": 3, **({"seed": 1} if name == "unlike.jsonl" else {})}
    rows, path = [{"id.x": index, "body": body} for index, body in enumerate([*bodies, None])], tmp_path / name
    write_parquet(path, pa.Table.from_pylist(rows)) if name == "a.parquet" else write_lines(path, rows)

    def job(column="body.messages", budget="body.budget", **output):
        return make_job(
            path, tiny_model, input={"column": column}, sampling={"columns": {"max_tokens": budget}}, output=output
        )

    def answer(request):
        return [{"output_ids": [9] * request.max_tokens, "finish_reason": "length"}]

    results = run_table(job(include_prompt=True), answer)
    assert results.column_names[-2:] == ["id.x", "body"] and results["num_output_tokens"].to_pylist() == [2, 3, 0]
    assert results["output_text"][1].as_py().startswith("<s>user: de\nassistant:")
    assert results["error_code"][2].as_py() == "null_prompt"
    narrowed = run_table(job(columns=["id.x", "body.budget"]), answer).select(["id.x", "body.budget"])
    assert [list(row.values()) for row in python_rows(narrowed)] == [[0, 2], [1, 3], [2, None]]
    for misspelt in ({"column": "body.mesages"}, {"budget": "body.budgit"}):
        with pytest.raises(InvalidJob, match=r"Did you mean body\.|no row has a value at body\."):
            open_dataset(job(**misspelt))
