"""A folder that 0.1.0 began is refused if its prompts or texts would now differ, and only then."""

import pytest

from support.data import make_job
from tokenmill.checkpoint.locate import locate_model
from tokenmill.inputs.dataset import open_dataset
from tokenmill.rows.finish import result_schema
from tokenmill.store.mends import mends

CHAT = '{"messages": [{"role": "user", "content": "ba"%s}]}'


@pytest.mark.parametrize(
    ("name", "content", "template", "expected"),
    [
        ("a.jsonl", '{"input_ids": [5], "meta": {"a": 1}}', None, []),
        ("a.jsonl", CHAT % "", None, []),
        ("a.csv", 'q,n\r\n"a\nb",1\r\n', "{{ q | trim }}{% if n %} {{ n }}{% endif %} {%- if n -%}\nA{% endif %}", []),
        ("a.csv", "q\na\n", "{% if q %}{{ q }}{% endif %}\nA", ["template"]),
        ("a.csv", "q\na\n", [{"role": "user", "content": "{{ q | tojson }}"}], ["template"]),
        ("a.csv", "q\na\n", "{{ q if q is not none }}", ["template"]),
        ("a.jsonl", '{"q": ["a"]}', "{{ q }}", ["template"]),
        ("a.jsonl", CHAT % ', "reasoning": "hm"', None, ["chats"]),
        ("a.jsonl", '{"text": "a", "n": 1}\n{"text": "a", "n": 0.5}', None, ["values"]),
        ("a.jsonl", '{"text": "a"}\n{"text": NaN}', None, ["values"]),
        ("a.csv", 'text\n"a\r\n\r\nb"\n', None, ["values"]),
        ("a.tsv", 'id\ttext\n1\t"a"\n', None, ["values"]),
    ],
)
def test_which_jobs_are_affected(tmp_path, tiny_model, name, content, template, expected):
    (tmp_path / name).write_bytes(content.encode())
    job = make_job(tmp_path / name, tiny_model, input={"template": template})
    dataset = open_dataset(job)
    assert list(mends(job, locate_model(job.engine), dataset, result_schema(job, dataset.layout))) == expected
