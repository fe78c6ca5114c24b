"""The dataset card."""

import pytest

from support import store
from tokenmill.report.card import render_card
from tokenmill.report.finish import report_now
from tokenmill.store.folder import CARD_MARK, OutputFolder
from tokenmill.store.manifest import read_manifest


def test_datasets_opens_the_folder_itself(tmp_path):
    import datasets

    store.run(tmp_path / "out", 10, n=2, errors={3})
    (tmp_path / "out" / "test.jsonl").write_text('{"a file": "of the user"}\n')
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert list(loaded) == ["train"]
    assert loaded["train"].sort(["row", "sample"]).to_list() == store.result_lines(range(10), 2, errors={3})


@pytest.mark.parametrize(
    ("model", "shown"),
    [("org/m", "org/m"), ("/home/ann/m", "m"), ("/home/ann/hub/models--org--m/snapshots/0123", "org/m")],
)
def test_it_has_the_model_settings_and_counts_but_no_path_or_secret(tmp_path, model, shown):
    _, stats = store.run(tmp_path, 10, n=2, errors={3})
    manifest = read_manifest(OutputFolder(tmp_path))
    manifest.job["engine"] |= {"model": model, "tokenizer": "/home/ann/t", "options": {"harmless": "hunter2"}}
    manifest.job["sampling"]["stop"] = ["\n```\n<script>\n"]
    card = render_card(manifest, stats)
    assert f"model: {shown}\n" in card and "temperature: 1" in card and "| Input rows | 10 of 10 |" in card
    assert not any(text in card for text in ("/home", "/nowhere", str(tmp_path), "hunter2", "\n```", "\n<script>"))


def test_it_goes_while_the_parts_change_and_is_left_alone_once_it_is_the_users(tmp_path):
    out = OutputFolder(tmp_path)
    store.run(tmp_path, 10, stop_after=4)
    card = out.card.read_text()
    with store.attempt_on(tmp_path, 10):
        assert not out.card.exists()
    out.card.write_text(card.replace(CARD_MARK, "Mine."))
    store.run(tmp_path, 10, overwrite=True)
    report_now(out)
    assert out.card.read_text() == card.replace(CARD_MARK, "Mine.")
