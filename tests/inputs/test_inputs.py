"""Files as users' tools write them give the clean file's prompts, or a message that names file and cause."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

from support.data import make_job, prompts_of, read_input, run_table, write_parquet
from tokenmill.errors import InvalidJob
from tokenmill.inputs.dataset import open_dataset

IDS = [[5, 6, 7], [8, 2, 9], [10, 11, 12]]
TEXTS = ["ba, de", 'say "ki"\nand é', "007"]


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("item", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float64"])
@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda item: pa.list_(item, 3)])
def test_any_list_of_any_integer(tmp_path, tiny_model, kind, item):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": pa.array(IDS, kind(pa.type_for_alias(item)))})
    assert prompts_of(path, tiny_model) == IDS


@pytest.mark.parametrize("item", [pa.int64(), pa.int8(), pa.bool_(), pa.float32()])
def test_a_mask_decides_what_is_padding_even_when_that_is_eos(tmp_path, tiny_model, item):
    ids = [[2, 2, 5, 2], [5, 2, 2, 2], [5, 6], [5, 6], [2, 2], None]
    masks = pa.array([[0, 0, 1, 1], [1, 1, 0, 0], None, [1], [0, 0], [1]]).cast(pa.list_(item))
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": ids, "attention_mask": masks})
    assert prompts_of(path, tiny_model) == [[5, 2], [5, 2], [5, 6], "bad_attention_mask", "empty_prompt", "null_prompt"]


def test_padding_is_removed_from_ids_written_as_json_too(tmp_path, tiny_model):
    rows = ['"[2, 5]","[0, 1]"', '"[5, 2]",', '"[5]",x', "[x],[1]", ",[1]"]
    path = write(tmp_path / "a.csv", "\n".join(["input_ids,attention_mask", *rows]))
    assert prompts_of(path, tiny_model) == [[5], [5, 2], "bad_attention_mask", "bad_prompt", "null_prompt"]
    path = write(tmp_path / "a.jsonl", lines({"ids": [2, 5]}, {"ids": ["x"]}))
    assert prompts_of(path, tiny_model, input={"column": "ids", "pad_id": 2}) == [[5], "bad_token_id"]


def test_parquet_under_another_name_is_never_passed_over(tmp_path):
    path = write_parquet(tmp_path / "b.parquet.gzip", {"input_ids": IDS})
    write_parquet(tmp_path / "a.parquet", {"input_ids": IDS})
    with pytest.raises(InvalidJob, match=r"b\.parquet\.gzip is Parquet under another name"):
        read_input(tmp_path)
    assert len(read_input(path)) == 3 and len(read_input(f"{tmp_path}/*", input={"format": "parquet"})) == 6


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<i4", ">i8"])
def test_npy_with_a_stated_pad(tmp_path, tiny_model, order, dtype):
    np.save(tmp_path / "a.npy", np.array([[0, 5, 0, 6], [7, 0, 0, 0], [0, 0, 0, 0]], dtype, order=order))
    assert prompts_of(tmp_path / "a.npy", tiny_model, input={"pad_id": 0}) == [[5, 0, 6], [7], "empty_prompt"]


def test_a_folder_as_spark_leaves_it(tmp_path):
    write_parquet(tmp_path / "lang=en%2Fgb/day=10/part-0.snappy.parquet", {"input_ids": IDS[:1]})
    write_parquet(tmp_path / "lang=fr/day=__HIVE_DEFAULT_PARTITION__/000000_0", {"input_ids": IDS[1:]})
    write_parquet(tmp_path / "lang=fr/day=1/no-rows.parquet", {"other": pa.array([], pa.int8())})
    write_parquet(tmp_path / "_temporary/0/part-1.parquet", {"input_ids": IDS})
    for name, content in [("_SUCCESS", ""), (".part-0.crc", "x"), ("empty.parquet", ""), ("README.md", "x")]:
        write(tmp_path / name, content)
    assert read_input(tmp_path) == [
        {"row": 0, "input_ids": IDS[0], "lang": "en/gb", "day": 10},
        {"row": 1, "input_ids": IDS[1], "lang": "fr", "day": None},
        {"row": 2, "input_ids": IDS[2], "lang": "fr", "day": None},
    ]


def test_files_whose_columns_differ_in_order_width_and_presence(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"input_ids": pa.array(IDS[:1], pa.large_list(pa.uint16())), "k": [None]})
    category = pa.array(["x"]).dictionary_encode()
    write_parquet(tmp_path / "b.parquet", {"k": pa.array([1], pa.int8()), "c": category, "input_ids": IDS[1:2]})
    write_parquet(tmp_path / "c.parquet", {"input_ids": IDS[2:], "k": [2**40], "c": pa.array(["y"], pa.large_string())})
    rows = read_input([tmp_path / "c.parquet", f"{tmp_path}/*.parquet"])
    assert [tuple(row.values()) for row in rows] == [
        (0, IDS[0], None, None),
        (1, IDS[1], 1, "x"),
        (2, IDS[2], 2**40, "y"),
    ]


def test_a_clash_of_types_matters_only_in_a_column_that_is_used(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"input_ids": IDS[:1], "k": [1]})
    write_parquet(tmp_path / "b.parquet", {"input_ids": IDS[1:], "k": ["x", "y"]})
    with pytest.raises(InvalidJob, match=r"b.parquet: the column k is string here, but int64"):
        read_input(tmp_path)
    assert [row["input_ids"] for row in read_input(tmp_path, output={"columns": []})] == IDS


def test_what_pandas_polars_and_datasets_save(tmp_path, tiny_model):
    import datasets
    import pandas as pd
    import polars as pl

    columns = {"input_ids": IDS, "note": TEXTS}
    clean = run_table(make_job(write_parquet(tmp_path / "clean.parquet", columns), tiny_model))
    frame = pd.DataFrame(columns, index=[7, 3, 5])
    frame.to_parquet(tmp_path / "pandas.parquet")
    frame.to_json(tmp_path / "pandas.json", orient="records", indent=2)
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    pl.DataFrame(columns).write_parquet(tmp_path / "polars.parquet")
    pl.DataFrame(columns).write_ipc(tmp_path / "polars.arrow")
    pl.DataFrame(columns).cast({"note": pl.Categorical}).write_ipc(tmp_path / "categorical.arrow")
    pyarrow.feather.write_feather(pa.table(columns), tmp_path / "a.feather")
    saved = datasets.Dataset.from_dict(columns)
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"note": "leaves a cache file in the folder"})
    for path in sorted(tmp_path.iterdir()):
        results = run_table(make_job(path, tiny_model))
        assert results.to_pylist() == clean.to_pylist() and not results.schema.metadata, path

    frame.to_csv(tmp_path / "pandas.csv")
    assert prompts_of(tmp_path / "pandas.csv", tiny_model) == IDS
    datasets.DatasetDict(train=saved, test=saved).save_to_disk(tmp_path / "splits")
    with pytest.raises(InvalidJob, match="the splits test, train"):
        read_input(tmp_path / "splits")


CSV = 'id,prompt\n1,"ba, de"\n2,"say ""ki""\nand é"\n3,007\n'
JSONL = lines(*({"id": index + 1, "prompt": text} for index, text in enumerate(TEXTS)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff\r\n" + CSV.replace("\n", "\r\n").replace("\r\nand", "\nand") + ",\r\n\r\n"),
        ("a.csv", CSV.replace("id,", "id; ").replace(',"', ';"').replace("3,", "3;")),
        ("a.tsv", CSV.replace("id,", "id\t").replace(',"', '\t"').replace("3,", "3\t")),
        ("a.csv", CSV.replace("id,", "id, ").replace(',"', ', "').replace("3,", "3, ")),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").strip()),
        ("a.json", "[" + ",".join(JSONL.splitlines()) + "]"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_text_files(tmp_path, name, content):
    expected = [{"row": index, "id": index + 1, "prompt": text} for index, text in enumerate(TEXTS)]
    assert read_input(write(tmp_path / name, content)) == expected


def test_a_null_in_a_csv_of_one_column_is_a_row(tmp_path):
    rows = read_input(write(tmp_path / "a.csv", 'prompt\n[1]\n""\n\nba\n'))
    assert [row["prompt"] for row in rows] == ["[1]", None, "ba"]


def test_a_delta_table_is_not_taken_for_a_folder_of_parquet(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", {"input_ids": IDS})
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InvalidJob, match="rows that were replaced or deleted"):
        read_input(tmp_path)


def test_text_is_never_reinterpreted(tmp_path):
    rows = read_input(write(tmp_path / "a.csv", "prompt,zip,day,none\n12,007,2024-01-02,NA\n13,1,2024-01-03,null\n"))
    assert list(rows[0].values()) == [0, "12", "007", "2024-01-02", "NA"]


def test_json_values_of_mixed_type_are_kept_and_judged_row_by_row(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("tokenmill.inputs.formats.records.BATCH_BYTES", 150)
    prompts = [[5], [6], [7, 1.5], [7, "x"], "text", None, [2**70], [8]]
    metas = [1, 2, {"a": 1}, "2024-01-01", {}, None, [1], 2**70]
    path = write(
        tmp_path / "a.jsonl", lines(*({"input_ids": p, "meta": m} for p, m in zip(prompts, metas, strict=True)))
    )
    bad = "bad_token_id"
    assert prompts_of(path, tiny_model) == [[5], [6], bad, bad, "bad_prompt", "null_prompt", bad, [8]]
    assert [row["meta"] and json.loads(row["meta"]) for row in read_input(path)] == metas


def test_json_booleans_among_floats_stay_booleans(tmp_path):
    path = write(tmp_path / "a.jsonl", lines({"input_ids": [5], "score": 0.5}, {"input_ids": [6], "score": True}))
    assert [row["score"] for row in read_input(path)] == ["0.5", "true"]


def test_tensorrt_llms_ragged_csv(tmp_path, tiny_model):
    assert prompts_of(write(tmp_path / "a.csv", "5, 6, 7\n8,\r\n\n9, 10"), tiny_model) == [[5, 6, 7], [8], [9, 10]]
    np.savetxt(tmp_path / "b.csv", IDS, delimiter=",")
    assert prompts_of(tmp_path / "b.csv", tiny_model) == IDS


def test_a_lone_candidate_is_the_prompt_and_a_template_needs_no_column(tmp_path, tiny_model):
    path = write_parquet(tmp_path / "a.parquet", {"number": [1, 2], "question": ["ba", "de"]})
    assert open_dataset(make_job(path)).layout.prompt_column == "question"
    for source in (path, write(tmp_path / "a.csv", "number\n1\n2\n")):
        assert prompts_of(source, tiny_model, input={"template": "P"}, output={"columns": []}) == [[1, 50]] * 2


@pytest.mark.parametrize("name", ["trtllm-bench.jsonl", "gptManagerBenchmark.json"])
def test_benchmark_files_bring_their_output_lengths(tmp_path, tiny_model, monkeypatch, name):
    monkeypatch.setattr("tokenmill.inputs.formats.text.BATCH_BYTES", 160)
    key = "output_tokens" if name.endswith("jsonl") else "output_len"
    samples = [{"task_id": index, "input_ids": ids, key: 4 + index} for index, ids in enumerate(IDS)]
    whole = json.dumps({"metadata": {"workload_type": "x"}, "samples": samples, "more": [1]}, indent=1)
    path = write(tmp_path / name, lines(*samples) if name.endswith("jsonl") else whole)

    def lengths(**sampling):
        job = make_job(path, tiny_model, sampling=sampling)
        results = run_table(job, lambda request: [{"output_ids": [9] * request.max_tokens, "finish_reason": "length"}])
        assert results["input_ids"].to_pylist() == IDS
        return results["num_output_tokens"].to_pylist()

    assert lengths() == [4, 5, 6]
    assert lengths(max_tokens=2) == [2, 2, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "version https://git-lfs", "a.parquet: .*magic bytes"),
        ("a.parquet", "", "holds no data"),
        ("a.dat", "hello", "Set input.format"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "a.jsonl: line 3 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2 should be a JSON object"),
        pytest.param("a.jsonl", lines({"text": "a" * 2000}), "line 1 is longer than input.max_row_mb", id="long line"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "what surrounds the array"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 cells, but the header .* has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "unexpected end of data"),
        ("a.csv", "text,text\na,b\n", "names 'text' twice"),
        ("a.csv", "id,text\n", "there are no rows"),
        ("a.csv", "What is a bee?\nWhat is a fly?\n", "say which column is the prompt"),
        ("a.csv", "1,hello\n2,there\n", "say which column is the prompt"),
        ("a.jsonl", lines({"source": "a", "dialog": [{"who": "human", "says": "b"}]}), "say which column"),
        ("a.jsonl", lines({"source": "a", "input_ids": ["1", "2"]}), r"input_ids \(list<item: string>\)"),
        ("a.jsonl", lines({"doc_id": "a", "size": 1}), "say which column"),
        ("a.csv", 'id,text\n1,"say \\"hi\\" now"\n', "line 2: .* with each . in it doubled .in Spark"),
        ("a.csv", 'tokens\n"[5, 6]"\n[7]\n', "tokens holds lists written as text"),
        ("a.jsonl", lines({"prompt": '[{"role": "user", "content": "a"}]'}), "prompt holds lists written as text"),
        ("a.json", '{"id":{"0":7,"1":8},"prompt":{"0":"a","1":"b"}}', 'Save it with orient="records"'),
        pytest.param("a.csv", ",".join(map(str, range(20))) + "\n" + "5," * 20, "header=False", id="numbered"),
        ("a.csv", "1, 2\n3, x\n", "line 2: expected token ids"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", lines({"question": "a", "answer": "b"}), "The candidates are 'question', 'answer'"),
        ("a.jsonl", lines({"a": [[1]]}), r"no column holds .* a \(list<item: list<item: int64>>\)"),
    ],
)
def test_a_bad_file_is_refused_on_opening(tmp_path, name, content, message):
    with pytest.raises(InvalidJob, match=message):
        open_dataset(make_job(write(tmp_path / name, content), input={"max_row_mb": 0.001}))


def test_missing_things_get_their_nearest_spelling(tmp_path):
    path = write_parquet(tmp_path / "prompts.parquet", {"input_ids": IDS, "budget": [1, 2, 3]})
    for path_, sections, message in [
        (tmp_path / "promts.parquet", {}, r"no such file or folder. Did you mean prompts.parquet\?"),
        (path, {"input": {"column": "inputids"}}, r"no column inputids. Did you mean input_ids\?"),
        (path, {"input": {"column": "budget"}}, "budget is int64, but a prompt is"),
        (path, {"input": {"template": "{{ budgit }}"}}, r"input.template: .* Did you mean budget\?"),
        (path, {"input": {"template": "Spend {budget}"}}, r"the same prompt. Write \{\{ budget }}"),
        (path, {"output": {"columns": ["budgit"]}}, r"output.columns: .* Did you mean budget\?"),
        (path, {"sampling": {"n": {"column": "budgit"}}}, r"sampling.n: .* Did you mean budget\?"),
    ]:
        with pytest.raises(InvalidJob, match=message):
            open_dataset(make_job(path_, **sections))
    write_parquet(tmp_path / "z.parquet", {"budget": [1]})
    with pytest.raises(InvalidJob, match=r"z.parquet: it lacks the prompt column, input_ids"):
        open_dataset(make_job(tmp_path))
    write(tmp_path / "more.csv", "1,2")
    with pytest.raises(InvalidJob, match="mixes formats"):
        open_dataset(make_job(tmp_path))


def test_globs_and_an_output_inside_the_input(tmp_path):
    root = tmp_path / "odd [name]"
    for number, name in enumerate(["a/x.parquet", "a/b/y.parquet", "out/data/part.parquet", "z.parquet"]):
        write_parquet(root / name, {"input_ids": [[number]]})

    def found(pattern):
        return [row["input_ids"][0] for row in read_input(f"{root}/{pattern}", output={"path": root / "out"})]

    assert found("") == found("**/*.parquet") == found("**") == found("*") == [1, 0, 3]
    assert (found("*.parquet"), found("*/?.parquet"), found("a/**/y.*"), found("[a]")) == ([3], [0], [1], [1, 0])
