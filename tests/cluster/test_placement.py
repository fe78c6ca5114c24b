import random

import pytest

from tokenmill.cluster import gpus
from tokenmill.cluster.gpus import Gpu, count_real_gpus, select_gpus, visible_gpus
from tokenmill.cluster.placement import RankHost, local_hosts, place_replicas
from tokenmill.errors import InvalidJob

UUIDS = ["GPU-aa10", "GPU-aa21", "GPU-bb32", "GPU-cc43"]


def host(selection, node="a", uuids=UUIDS):
    return RankHost(node, select_gpus(selection, uuids))


def layout(hosts, world_size=1, replicas="auto"):
    """For each rank, the names of its engine's GPUs on each node."""
    return [
        place and {node: ",".join(gpu.name for gpu in gpus) for node, gpus in place.gpus_by_node.items()}
        for place in place_replicas(hosts, world_size, replicas).places
    ]


@pytest.mark.parametrize(
    ("selection", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("2", [2]),
        ("3, 1", [3, 1]),
        ("GPU-bb32,GPU-aa2", [2, 1]),
        ("0,GPU-aa10", [0]),
        ("1,-1,2", [1]),
        ("1,7,2", [1]),
        ("GPU-aa", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(selection, indices):
    assert [gpu.uuid for gpu in select_gpus(selection, UUIDS)] == [UUIDS[index] for index in indices]


def test_without_a_driver_gpus_are_divided_but_not_used(monkeypatch):
    monkeypatch.setattr(gpus, "_installed_uuids", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert visible_gpus() == (Gpu("0"), Gpu("1"))
    assert visible_gpus("cpu") == ()
    assert not count_real_gpus()
    assert "no NVIDIA driver" in place_replicas([RankHost.here("auto")], 1, "auto").notes[-1]
    with pytest.raises(InvalidJob, match="no GPU is visible"):
        visible_gpus("cuda")


def test_mig_slices_of_one_gpu_are_divided():
    assert layout([host("MIG-a1,MIG-b2")] * 2) == [{"a": "MIG-a1"}, {"a": "MIG-b2"}]


@pytest.mark.gpu
def test_nvml_finds_the_gpus_that_cuda_finds():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    found = {f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())}
    assert {gpu.uuid for gpu in visible_gpus()} == found


def test_ranks_that_see_everything_divide_it():
    assert layout([host(None)] * 2, world_size=2) == [{"a": "0,1"}, {"a": "2,3"}]


def test_ranks_that_see_a_subset_keep_to_it():
    assert layout([host("3,1")] * 3) == [{"a": "3"}, {"a": "1"}, None]
    assert layout([host("0,1"), host("2,3")], world_size=2) == [{"a": "0,1"}, {"a": "2,3"}]


def test_under_cgroups_every_rank_calls_its_own_gpu_0():
    assert layout([host("0", uuids=[uuid]) for uuid in UUIDS]) == [{"a": "0"}] * 4


def test_one_gpu_under_two_names_is_used_once():
    assert layout([host("0"), host("GPU-aa10")]) == [{"a": "0"}, None]


def test_a_node_whose_driver_is_down_stands_aside():
    assert layout([host("0", "a", uuids=None), host("0", "b")]) == [None, {"b": "0"}]


def test_unused_gpus_and_surplus_ranks_are_reported():
    notes = place_replicas([host(None)] * 2, 3, "auto").notes
    assert [note.split(" ", 4)[:4] for note in notes] == [["1", "of", "4", "GPUs"], ["1", "of", "2", "ranks"]]
    assert place_replicas([host(None)] * 4, 1, "auto").notes == ()
    assert "can run only 2" in place_replicas([host(None)] * 2, 1, 4).notes[0]


def test_fewer_replicas_are_spread_over_the_nodes():
    assert layout([host(None, node) for node in "aabb"], replicas=2) == [{"a": "0"}, None, {"b": "0"}, None]


def test_an_engine_spans_as_few_nodes_as_divide_it():
    assert layout([host(None, node) for node in "aabcde"], world_size=6) == [
        {"a": "0,1,2", "b": "0,1,2"},
        None,
        None,
        {"c": "0,1,2", "d": "0,1,2"},
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("hosts", "world_size", "replicas", "message"),
    [
        ([host(str(index)) for index in range(4)], 2, "auto", "--gpus-per-task"),
        ([host(str(index), node) for node in "ab" for index in range(4)], 8, "auto", "--gpus-per-task"),
        ([host("0,1")], 4, "auto", "only 2 are visible"),
        ([host(None, "a"), host(None, "b")], 7, "auto", "equally many"),
        ([host(None)] * 3, 2, 3, "needs 6 GPUs, but 4"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_remedy(hosts, world_size, replicas, message):
    with pytest.raises(InvalidJob, match=message):
        place_replicas(hosts, world_size, replicas)


def test_on_the_cpu_each_rank_is_a_replica_and_they_share_the_cores(monkeypatch):
    monkeypatch.setattr("tokenmill.cluster.cores._HARDWARE_THREADS_PER_CORE", 1)
    here = RankHost("a", (), frozenset(range(24)))
    assert [place.threads for place in place_replicas([here] * 3, 2, "auto").places] == [4, 4, 4]
    assert [len(local_hosts(*case, 2)) for case in ((here, "auto"), (here, 3), (host(None), "auto"))] == [1, 3, 2]


def test_no_gpu_is_ever_shared_or_unseen():
    rng, num_placed = random.Random(0), 0
    for _ in range(1000):
        names = [rng.sample("0123", rng.randint(1, 4)) for _ in range(rng.randint(1, 8))]
        hosts = [host(",".join(selection), rng.choice("abc")) for selection in names]
        world_size = rng.choice([1, 2, 3, 4, 6, 8])
        try:
            places = place_replicas(hosts, world_size, rng.choice(["auto", 1, 2])).places
        except InvalidJob:
            continue
        num_placed += 1
        placed = [(place, own) for place, own in zip(places, hosts, strict=True) if place]
        used = [(node, gpu.uuid) for place, _ in placed for node, held in place.gpus_by_node.items() for gpu in held]
        assert len(set(used)) == len(used) == len(placed) * world_size
        assert [place.replica for place, _ in placed] == list(range(len(placed)))
        assert all(place.nodes[0] == own.node and set(place.gpus) <= set(own.gpus) for place, own in placed)
    assert num_placed > 300
