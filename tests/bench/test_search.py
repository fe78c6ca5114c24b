import math
import random

from support.jobs import write_job
from tokenmill.cluster.placement import RankHost
from tokenmill.executors.protocol import Blueprint, Limits
from tokenmill.job.load import load_job
from tokenmill.runtime.options import RunOptions
from tokenmill.runtime.preflight import preflight
from tokenmill.tools.bench.workload import change
from tokenmill.tools.tune.grid import default_grid
from tokenmill.tools.tune.search import Search, Trial

GRID = {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3], "c": [0, 1, 2, 3]}
OWN = {"a": 0, "b": 0, "c": 0}


def search_with(rate_of, max_trials=100):
    search = Search(GRID, OWN)
    while search.num_tried < max_trials and (settings := search.next_new()) is not None:
        search.record(Trial(settings=settings, rate=rate_of(OWN | settings)))
    while (settings := search.next_repeat()) is not None:
        search.record(Trial(settings=settings, rate=rate_of(OWN | settings)))
    return search


def test_given_the_trials_it_covers_the_grid_once():
    search = search_with(lambda point: 100 + point["a"] * point["b"] * point["c"])
    assert search.num_tried == 64
    assert Search(GRID, OWN, [Trial(settings={}, rate=1)]).next_new() == {"a": 1}
    assert search.winner().settings == {"a": 3, "b": 3, "c": 3}


def test_independent_settings_are_found_in_far_fewer_trials():
    rng = random.Random(0)
    for _ in range(20):
        gains = {key: rng.sample([0, 10, 20, 30], 4) for key in GRID}
        search = search_with(lambda point, gains=gains: 100 + sum(gains[key][point[key]] for key in GRID), 12)
        assert search.winner().rate == 190


def test_a_lucky_timing_does_not_win():
    luck = [50]
    search = search_with(lambda point: 100 + (luck.pop() if point["b"] == 2 and luck else 0) + 5 * (point["a"] == 1))
    assert search.winner().settings.get("a") == 1 and search.winner().rate == 105


def test_noise_alone_seldom_displaces_the_jobs_own_settings():
    rng = random.Random(0)
    winners = [search_with(lambda _: rng.gauss(100, 1), 10).winner().settings for _ in range(100)]
    assert winners.count({}) >= 90


def test_settings_that_turn_rows_away_do_not_win():
    search = Search(
        GRID, OWN, [Trial(settings={}, rate=100, error_rows=1), Trial(settings={"a": 1}, rate=900, error_rows=7)]
    )
    assert search.winner().settings == {}
    assert search.ranking()[-1].failure == "7 rows became errors"


def test_a_trial_is_hopeless_only_beside_one_that_ran():
    search = Search(GRID, OWN, [Trial(settings={}, failure="out of memory", seconds=1)])
    assert search.hopeless_seconds == math.inf
    search.record(Trial(settings={"a": 1}, rate=5, seconds=100))
    assert search.hopeless_seconds == 360


def fingerprint(job):
    return preflight(job, RunOptions(), [RankHost("here")]).fingerprint.settings


def test_default_grids_change_no_result(tmp_path):
    job = load_job(write_job(tmp_path, engine={"kv_fraction": 0.5}))
    blueprint = Blueprint(Limits(1, 1, 1, max_batch_size=64))
    grids = {
        backend: default_grid(job, backend, blueprint, num_gpus=4) for backend in ("builtin", "trtllm", "tensorrt")
    }
    settings = {(key, value) for grid in grids.values() for key in grid for value in grid[key]}
    for key, value in settings:
        assert fingerprint(change(job, {key: value})) == fingerprint(job), key
    assert grids["builtin"]["engine.tensor_parallel"] == [1, 2, 4]
    assert grids["builtin"]["engine.kv_fraction"][0] == 0.5
    assert grids["tensorrt"]["engine.max_batch_size"] == [None, 32, 16]
    assert "engine.multi_block_mode" in grids["tensorrt"] and "engine.tensor_parallel" not in grids["tensorrt"]
