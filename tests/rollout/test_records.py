"""A return annotation gives columns, and what a function returns is held to it."""

import enum
from dataclasses import dataclass
from typing import Any, Literal, Optional, TypedDict

import numpy as np
import pyarrow as pa
import pydantic
import pytest

from tokenmill.errors import InvalidJob
from tokenmill.inputs.columns import python_rows
from tokenmill.rollout.records import RecordType, WrongRecord, as_batch


class Grade(enum.Enum):
    GOOD = "good"


@dataclass
class Step:
    text: str
    score: float | None


class Tree(TypedDict):
    children: "list[Tree]"


class Optionals(TypedDict, total=False):
    note: str


class Whole(Optionals):
    count: int
    is_right: bool
    kind: Literal["a", "b"]
    grade: Grade
    steps: list[Step]
    messages: list[dict]
    anything: Any
    tree: Tree


class Checked(pydantic.BaseModel):
    text: str
    step: Optional[Step] = None  # noqa: UP045


class Clashing(TypedDict):
    error: str


WHOLE = {
    "count": np.int64(3),
    "is_right": np.True_,
    "kind": "a",
    "grade": Grade.GOOD,
    "steps": [Step("é", 1), {"text": "", "score": None}],
    "messages": [{"z": 1, "a": None}, {"b": 2.0}],
    "anything": Step("x", 0.5),
    "tree": {"children": [{"children": []}]},
}


def stored(annotation, returned):
    kind = RecordType(annotation)
    return python_rows(as_batch(kind.records(returned), kind.schema), keep_nulls=True)


def test_values_come_back_as_they_were_returned():
    (line,) = stored(Whole | None, WHOLE)
    steps = [{"text": "é", "score": 1.0}, {"text": "", "score": None}]
    assert line == WHOLE | {"note": None, "grade": "good", "steps": steps, "anything": {"text": "x", "score": 0.5}}
    assert repr(line["messages"]) == repr(WHOLE["messages"])
    assert RecordType(Whole).schema.field("steps").type == pa.list_(pa.struct({"text": "string", "score": "float64"}))


def test_a_dataclass_a_model_a_list_and_nothing():
    assert stored(Step, Step("a", None)) == [{"text": "a", "score": None}]
    assert stored(Checked | list[Checked], [Checked(text="a")] * 2) == [{"text": "a", "step": None}] * 2
    assert stored(list[Step], []) == stored(Step | None, None) == []


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("text", "expected a Whole, not 'text'"),
        (WHOLE | {"count": "3"}, "Whole.count should be int, not '3'"),
        (WHOLE | {"count": 2**63}, "Whole.count does not fit"),
        (WHOLE | {"count": None}, "Whole.count should be int, not None"),
        (WHOLE | {"note": "\ud800"}, "Whole.note holds half of a surrogate pair"),
        (WHOLE | {"kind": "c"}, "should be one of 'a', 'b'"),
        (WHOLE | {"steps": [{"text": 1, "score": 1}]}, "an item of Whole.steps.text should be str"),
        (WHOLE | {"messages": "hi"}, "Whole.messages should be a list"),
        (WHOLE | {"anything": {1}}, "Whole.anything: JSON holds .* no set"),
        (WHOLE | {"cuont": 1}, "Whole has no field 'cuont'"),
        ({"count": 1}, "Whole.is_right is missing"),
    ],
)
def test_a_wrong_value_is_named(returned, message):
    with pytest.raises(WrongRecord, match=message):
        RecordType(Whole).records(returned)


@pytest.mark.parametrize("annotation", [str, dict, dict[str, int], list, type(None), Step | Checked, Clashing])
def test_an_annotation_that_gives_no_columns_is_refused(annotation):
    with pytest.raises(InvalidJob, match="rename Clashing.error" if annotation is Clashing else "TypedDict"):
        RecordType(annotation)
