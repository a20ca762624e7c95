"""Containers on one machine share its memory."""

from collections import Counter
from dataclasses import replace

import pytest

from levelfleet import SpecError, load_spec
from levelfleet.core.memory_limits import MemoryLimits
from levelfleet.core.records import Ending
from tests.fleet import EXPERTS, TRAIN, Cluster, node


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def compose(actors=2, gigabytes=6.5, separator="/"):
    """By default, what is free of an 8 GB machine."""
    names = [f"box{separator}{number}" for number in range(actors + 1)]
    first = node(names[0], "learner", cpus=8, gigabytes=gigabytes)
    return [first, *(node(name, "actor", gigabytes=gigabytes) for name in names[1:])]


def workers(cluster):
    return Counter(worker.node.id for worker in cluster.scheduler.pool.workers.values())


def test_containers_share_what_machines_would_each_have(cluster):
    pool = cluster.scheduler.pool
    for nodes, most in ((compose(), 9), (compose(separator="-"), 16), (compose(gigabytes=64), 16)):
        cluster.groups(*nodes)
        assert pool.room("learner", nodes) + pool.room("actor", nodes) == most


def test_a_late_container_does_not_shrink_the_budget_by_what_workers_hold(cluster):
    nodes = [*compose(gigabytes=64), node("box/late", "actor", gigabytes=3)]
    cluster.groups(*nodes)
    assert cluster.scheduler.pool.room("actor", nodes) == 12


def test_workers_make_room_for_new_containers_as_their_tasks_end(cluster):
    cluster.run(EXPERTS, *compose())
    assert workers(cluster) == {"box/0": 2, "box/1": 2, "box/2": 2}
    for group in cluster.groups(*compose(actors=6)):
        cluster.scheduler.end(group, Ending("stopped"))
    assert len(cluster.groups()) == 7
    assert set(workers(cluster).values()) == {1}


def test_a_job_starts_however_little_there_is_to_share(cluster):
    (group,) = cluster.run(TRAIN, *compose(gigabytes=1))
    assert Counter(worker.role for worker in group.workers) == {"learner": 1, "actor": 2}


def test_a_gpu_job_waits_for_memory_that_other_containers_hold(tmp_path_factory):
    def jobs_on_gpu(separator):
        cluster = Cluster(tmp_path_factory.mktemp("home"))
        others = [node(f"box{separator}{n}", "actor", cpus=8, gigabytes=24) for n in range(2)]
        cluster.run(EXPERTS, *others)
        cluster.scheduler.cancel(cluster.job)  # its tasks keep their workers until they stop
        cluster.groups(*others, node(f"box{separator}gpu", cpus=16, gpus=1, gigabytes=24))
        for _ in range(8):
            groups = cluster.run(TRAIN)
        return sum(bool(group.leader.gpu) for group in groups)

    assert 0 < jobs_on_gpu("/") < jobs_on_gpu("-")


def test_a_job_that_the_machine_cannot_hold_is_refused(cluster):
    spec = load_spec(TRAIN | {"algorithm": {"envs": 1024, "rollout": 512}})
    for separator in "-/":
        nodes = compose(actors=4, gigabytes=6, separator=separator)
        nodes[0] = node(nodes[0].id, "learner", gigabytes=6 if separator == "/" else 64)
        cluster.groups(*(replace(each, limits=MemoryLimits(each.memory)) for each in nodes))
        if separator == "-":
            cluster.scheduler.admit(spec)
    with pytest.raises(SpecError, match=r"the cluster's machine has 6\.0 GB"):
        cluster.scheduler.admit(spec)
