"""`input.template` follows Jinja's documentation, and treats a row's values as data."""

import datetime

import jinja2
import pytest

from support.data import make_job, texts_of, write_lines, write_parquet
from tokenmill.errors import InvalidJob
from tokenmill.inputs.template import Template

ROW = {
    "q": "Why?",
    "n": 3,
    "null": None,
    "nan": float("nan"),
    "tags": ["é", None, 2.0],
    "record": {"b": "l'été <x>", "items": [{"keys": 1}], "_id": 7, "a": None},
    "day": datetime.date(2024, 1, 2),
}


def render(source):
    return Template(source).render(ROW, 10_000)


@pytest.mark.parametrize(
    "source",
    [
        "{{ q }}{% if n %} Hint{% endif %}\nAnswer:",
        "A\n  {% for i in range(n) %}\n  {{ i }}\n  {% endfor %}\nB",
        "A\n  {%- if q -%}\n  B\n{%- endif %}{# note #}\nC",
        "{{ q.lower().split('h')[0] }} {{ '%03d' % n }} {{ n / 2 }} {{ n > 2 }} {{ q if not q }}",
        "{{ null is none }} {{ null == none }} {{ q is not none }} {{ null or 'x' }} {{ record.a is none }}",
        "{% for key, value in record.items() if value %}{{ key }} {% endfor %}{{ record.get('z', 1) }} {{ day }}",
    ],
)
def test_it_renders_as_plain_jinja_does(source):
    assert render(source) == jinja2.Template(source).render(ROW)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ record | tojson }}", '{"b": "l\'été <x>", "items": [{"keys": 1}], "_id": 7, "a": null}'),
        ("{{ record['items'] | tojson(1) }}", '[\n {\n  "keys": 1\n }\n]'),
        ("{{ null | tojson }} {{ nan | tojson }} {{ day | tojson }}", 'null null "2024-01-02"'),
        ("{{ tags }} {{ 'x' ~ tags }}", '["é", null, 2.0] x["é", null, 2.0]'),
        ("{{ tags[:1] }} {{ tags | select }} {{ record.items | join }}", '["é"] ["é", 2.0] {"keys": 1}'),
        ("{{ record.items[0].keys }} {{ record._id }} {{ record.items() | length }}", "1 7 4"),
        ("{{ record.values | default('-') }}{% if record.update %}!{% endif %}", "-"),
        ("{% if nan %}!{% endif %}{{ nan | default('-') }} {{ nan is none }}", "- True"),
        ("{{ record.a | default('-') }} {{ record.a.b.c | default('-') }} {{ tags[1] | default('-') }}", "- - -"),
        ("{{ q }}\n", "Why?\n"),
    ],
)
def test_values_are_data(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ nan }}", "nan is null"),
        ("{{ record.a }}", r"record\.a is null"),
        ("{{ tags | join(', ') }}", r"tags\[1\] is null"),
        ("{{ record.values }}", "no key values"),
        ("{{ record.typo | tojson }}", "no key typo"),
        ("{{ record.get('z') }}", "prints a null"),
        ("{{ q.title }}", "prints a function"),
    ],
)
def test_what_has_no_text_never_prints(source, message):
    with pytest.raises(jinja2.TemplateError, match=message):
        render(source)


def test_nan_is_null_in_every_format(tmp_path, tiny_model):
    settings = {"template": "{{ q }}{% if score %} ({{ score }}){% endif %}"}
    rows = [{"q": "a", "score": float("nan")}, {"q": "b", "score": 0.5}]
    parquet = write_parquet(tmp_path / "a.parquet", {name: [row[name] for row in rows] for name in rows[0]})
    for path in (parquet, write_lines(tmp_path / "a.jsonl", rows)):
        assert texts_of(path, tiny_model, input=settings) == ["<s>a", "<s>b (0.5)"]


@pytest.mark.parametrize("role", ["User", "human", "sytem"])
def test_a_misspelt_role_is_refused(role):
    with pytest.raises(InvalidJob, match=f"role.*'user'.*{role}"):
        make_job("a.jsonl", input={"template": [{"role": role, "content": "{{ q }}"}]})
