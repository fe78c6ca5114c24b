"""status, the summary and the report."""

import json
from html.parser import HTMLParser

import pyarrow as pa
import pytest
import tokenizers

from support import store
from support.jobs import tokenmill
from tokenmill.report import format
from tokenmill.report.findings import findings
from tokenmill.report.finish import finish_attempt, report_now
from tokenmill.report.status import format_status, read_status
from tokenmill.report.summary import summarize
from tokenmill.store.folder import OutputFolder
from tokenmill.store.progress import Progress, ReplicaStatus

MARKUP = '</td><script src="x">alert(1)</script>\x1b[2J'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_status_follows_a_job_from_the_queue_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.report.status.job_state", {"41": "PENDING"}.get)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    out = OutputFolder(tmp_path)
    out.slurm.mkdir()
    (out.slurm / "job_id").write_text("41\n")
    assert format_status(read_status(out)) == "State   not started\nSlurm   job 41, PENDING"
    with store.attempt_on(tmp_path, 10) as attempt:
        assert read_status(out).state == "starting"
        store.commit(store.writer_for(attempt), store.results(range(4), errors={1}))
        replicas = [ReplicaStatus(replica=n, node="n1", state="running" if n != 7 else "retired") for n in range(40)]
        attempt.publish(
            Progress(rows=5, error_rows=1, output_tokens_per_second=1234, eta_seconds=7260, replicas=replicas)
        )
        text = format_status(read_status(out))
        for expected in ("running (attempt 1)", "5 of 10 (50%)", "1,234 output", "2 h 1 min", "retired", "39 replicas"):
            assert expected in text
    assert [getattr(read_status(out), key) for key in ("state", "rows", "error_rows")] == ["killed", 4, 1]
    with store.attempt_on(tmp_path, 10) as attempt:
        finish_attempt(attempt, failure="no engine would load")
    assert [getattr(read_status(out), key) for key in ("state", "failure")] == ["failed", "no engine would load"]
    store.run(tmp_path, 10)
    assert read_status(out).state == "complete"
    out.parts()[0].unlink()
    (out.slurm / "job_id").unlink()
    status = json.loads(tokenmill("status", tmp_path, "--json"))
    assert (status["state"], status["rows"], status["total_rows"]) == ("incomplete", 6, 10)


def test_text_from_the_data_stays_text(tmp_path):
    table = store.results([0, 1], errors={1})
    for name in ("question", "error"):
        table = table.set_column(table.schema.get_field_index(name), name, [[MARKUP] * 2])
    with store.attempt_on(tmp_path / "<b>", 3) as attempt:
        store.commit(store.writer_for(attempt), table)
        summary = summarize(attempt.out, finish_attempt(attempt, failure=MARKUP))
    page = Page(attempt.out.report)
    assert page.text.count(MARKUP) == 3 and "<b>" in page.text
    assert page.tags.isdisjoint({"script", "link", "img"}) and page.attributes.isdisjoint({"src", "href"})
    assert "\x1b" not in summary and "alert(1)</script>\\x1b[2J" in summary
    assert "2 of 3, 1 error" in summary and str(attempt.out.data) in summary


@pytest.mark.parametrize("pad_id", [None, -1, ord("!")])
def test_token_ids_are_shown_as_text_without_padding_or_what_the_prompts_share(tmp_path, pad_id):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompts = [list(f"Be brief.\n{question}\nassistant\n".encode()) for question in ("Why?", "Who?")]
    if pad_id:
        prompts = [[pad_id, *prompts[0]], [*prompts[1], pad_id]]
    table = store.results([0, 1]).set_column(8, "question", [prompts])
    table = table.set_column(2, "output_ids", pa.array([list(b"So."), list(b"Me.")], table["output_ids"].type))
    with store.attempt_on(tmp_path / "out", 2, pad_id=pad_id, tokenizer_folder=tmp_path) as attempt:
        store.commit(store.writer_for(attempt, schema=table.schema), table)
        summary = summarize(attempt.out, finish_attempt(attempt))
    assert summary.startswith("Row 0: Why?\n  -> So.\n\nRow 1: Who?\n  -> Me.\n")


def test_identical_answers_are_counted_without_their_prompts(tmp_path, monkeypatch):
    table = store.results(range(6), errors={5})
    ids = [[1, 7, 8], [2, 7, 8], [3, 7, 8], [7, 8, 9], [7], None]
    table = table.set_column(2, "output_ids", pa.array(ids, table["output_ids"].type))
    table = table.set_column(7, "num_output_tokens", pa.array([2, 2, 2, 2, 1, 0], pa.int32()))
    with store.attempt_on(tmp_path, 6) as attempt:
        store.commit(store.writer_for(attempt), table)
        stats = finish_attempt(attempt)
    assert stats["identical_answers"] == {"answers": 5, "repeats": 2}
    assert "40% of answers are identical to another." in Page(attempt.out.report).text
    monkeypatch.setattr("tokenmill.stats.repeats._MOST_ANSWERS", 2)
    assert "50% of the first 2 answers are identical to another." in findings(report_now(attempt.out))


@pytest.mark.parametrize(("stop_after", "errors"), [(0, ()), (None, range(5))], ids=["no rows", "only errors"])
def test_a_job_with_no_answers_still_has_its_report_and_summary(tmp_path, stop_after, errors):
    _, stats = store.run(tmp_path, 5, stop_after=stop_after, errors=errors)
    assert findings(stats)[0] in Page(tmp_path / "report.html").text
    assert findings(stats)[0] in summarize(OutputFolder(tmp_path), stats)


def test_report_on_request_leaves_no_stats_that_would_go_stale(tmp_path):
    with store.attempt_on(tmp_path, 10) as attempt:
        store.commit(store.writer_for(attempt), store.results(range(8)))
        assert report_now(attempt.out)["attempts"][0]["outcome"] == "running"
        assert attempt.out.report.exists() and not attempt.out.stats.exists()
    assert "12% of answers hit max_tokens" in tokenmill("report", tmp_path)
    assert json.loads(attempt.out.stats.read_text())["rows"] == 8


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"finish_reasons": {"length": 38, "stop": 62}}, "38% of answers hit max_tokens"),
        ({"random_weights": True}, "weights were random"),
        ({"truncated_rows": 1}, "1 prompt had to be truncated"),
        ({"dropped_rows": 25}, "dropped 25 rows (25%)"),
        ({"startup_seconds": 60}, "loading the model took 60%"),
        ({"idle_tail_seconds": 30}, "replicas waited 30 s"),
        ({"counters": {"preemptions": 3}}, "preempted 3 times"),
        ({"prompt_tokens": 16_000}, "16 prompt tokens were computed for each"),
        ({"reused_tokens": 500}, "saved 50% of the prefill"),
        ({"repeated_tokens": 500}, "500 tokens"),
    ],
)
def test_each_finding_has_its_own_cause(tmp_path, change, expected):
    plain = {"finish_reasons": {"stop": 100}, "prompt_tokens": 1000, "output_tokens": 1000, "identical_answers": None}
    stats = store.run(tmp_path, 100)[1] | plain | {"wall_seconds": 100, "generation_seconds": 90}
    assert findings(stats) == []
    (finding,) = findings(stats | change)
    assert expected in finding


def test_a_constrained_answer_that_was_cut_off_is_called_out(tmp_path):
    stats = store.run(tmp_path, 10)[1]
    (finding,) = set(findings(stats | {"constrained": True})) - set(findings(stats))
    assert finding.startswith("2 answers had no room to finish")


def test_figures_are_readable_at_their_boundaries():
    assert list(map(format.percent, (0, 1e-5, 0.025, 0.999, 1))) == ["0%", "under 0.1%", "2.5%", "over 99%", "100%"]
    assert list(map(format.duration, (None, 0.02, 0.9999, 119.7, 3599))) == ["-", "20 ms", "1 s", "2 min", "1 h"]
    assert list(map(format.size, (999, 1023, 999.7 * 1024, 5 << 40))) == ["999 B", "1.0 KiB", "1.0 MiB", "5.0 TiB"]
