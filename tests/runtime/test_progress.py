"""What the progress line says, from what the replicas report."""

from types import SimpleNamespace

import pytest

from tokenmill.job.sampling import Sampling
from tokenmill.runtime.coordinator import meter
from tokenmill.runtime.coordinator.rank_table import RankTable
from tokenmill.runtime.display import describe
from tokenmill.runtime.messages import Budget, Report


@pytest.fixture
def line_at(monkeypatch):
    """Gives the line of a job of 64 rows, once its one replica has reported this at that second."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(meter, "time", clock)
    manifest = SimpleNamespace(num_rows=64, job={"sampling": Sampling().model_dump(mode="json")})
    ranks = RankTable(["node"], send=lambda *_: None)
    ranks.assign(0, SimpleNamespace(place=SimpleNamespace(replica=0)))
    gauge = meter.Meter(SimpleNamespace(manifest=manifest, committed=[], error_rows=0, publish=lambda _: None), ranks)

    def line(second, **report):
        clock.monotonic = lambda: 1000 + second
        ranks.note_message(0, Report(state="running", **report))
        return describe(gauge.measure(), 64)

    return line


def test_there_is_a_rate_and_an_eta_before_the_first_row_ends(line_at):
    budget = Budget(rows=16, prompt_tokens=16 * 500, output_tokens=16 * 100)
    line_at(0, budget=budget)
    assert line_at(2, budget=budget, prefill_tokens=1000, generated_tokens=1) == "0%  0/64 rows  500 prompt tokens/s"
    assert line_at(4, budget=budget, generated_tokens=400) == "0%  0/64 rows  100 tokens/s  ETA up to 60 s"
    # One early row does not make it 63 times as long, and many short answers make it shorter.
    assert line_at(8, budget=budget, generated_tokens=800, finished_rows=1).endswith("ETA 56 s")
    assert line_at(10, budget=budget, generated_tokens=1000, finished_rows=32).endswith("ETA 10 s")


def test_a_scoring_job_goes_by_its_prompts(line_at):
    budget = Budget(rows=64, prompt_tokens=64_000)
    line_at(0, budget=budget)
    assert line_at(4, budget=budget, prefill_tokens=4000) == "0%  0/64 rows  1,000 prompt tokens/s  ETA up to 60 s"


def test_it_warns_once_when_most_answers_are_cut_off(line_at, caplog):
    for second, (stop, length) in enumerate([(0, 5), (10, 10), (10, 11), (10, 30)]):
        line_at(2 * second, finished_rows=stop + length, finish_reasons={"stop": stop, "length": length})
    assert [record.getMessage()[:39] for record in caplog.records] == ["11 of the first 21 answers were cut off"]
