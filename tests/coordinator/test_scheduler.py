"""Placement on clusters too large or too unlucky to start for real. Workers here only register."""

import time
from itertools import combinations

import pytest

from levelfleet import SpecError, load_spec
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.store.inputs import store_upload
from tests.fleet import EXPERTS, TRAIN, Cluster, node


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_task_leaves_a_broken_node_and_fails_only_when_none_is_left(cluster):
    (group,) = cluster.run(TRAIN, node("good", cpus=16), node("bad", "actor"))
    broken = next(actor for actor in group.actors if actor.node.id == "bad")
    cluster.scheduler.conclude(group, broken, Ending("hopeless", "no libGL"))
    (group,) = cluster.groups()
    assert {worker.node.id for worker in group.workers} == {"good"}
    cluster.scheduler.conclude(group, group.actors[0], Ending("hopeless", "no libGL"))
    assert cluster.state == "failed"


def test_lost_nodes_never_fail_a_task_but_repeated_deaths_on_one_do(cluster, monkeypatch):
    monkeypatch.setattr("levelfleet.coordinator.scheduling.scheduler._SAME_FAULT_SECONDS", -1)
    cluster.run(TRAIN, node("first"))
    for number in range(10):
        assert cluster.groups(node(f"spot {number}", cpus=1))
    for _ in range(6):
        assert cluster.state == "running"
        cluster.scheduler.pool.lose(cluster.groups()[0].leader, "died")
        cluster.groups()
    assert cluster.state == "failed"


def test_training_moves_to_a_gpu_that_joins(cluster):
    (group,) = cluster.run(TRAIN, node("cpu"))
    cluster.groups(node("cpu"), node("gpu", "learner", gpus=1))
    assert cluster.scheduler.orders(group.leader).assignments[0].stop
    cluster.scheduler.conclude(group, group.leader, Ending("stopped"))
    assert cluster.groups()[0].leader.gpu


def test_a_job_says_when_its_gpu_is_gone(cluster):
    assert not cluster.run(TRAIN | {"resources": {"device": "cuda"}}, node("cpu"))
    assert cluster.scheduler.activities()[cluster.job].waiting == "no GPU node is available"


def test_searches_fill_every_core_and_hand_their_routes_to_a_gpu(cluster):
    groups = cluster.run(EXPERTS, node("a", "actor", 3), node("b", "learner", 2, gpus=1))
    assert sorted(group.leader.node.id for group in groups) == list("aaabb")
    assert all(group.hand_over and not group.leader.gpu for group in groups)
    cluster.scheduler.conclude(groups[0], groups[0].leader, Ending("advanced", stage="distil"))
    (distilling,) = (group for group in cluster.groups() if group.leader.gpu)
    assert (distilling.attempt.level, distilling.hand_over) == (groups[0].attempt.level, False)
    assert len(cluster.groups()) == 6


def test_a_search_yields_its_core_to_one_of_higher_priority(cluster):
    (low,) = cluster.run(EXPERTS, node("one", cpus=1))
    cluster.run(EXPERTS | {"priority": 1})
    assert low.stop_by is not None
    cluster.scheduler.conclude(low, low.leader, Ending("stopped"))
    assert [group.attempt.job.id for group in cluster.groups()] == [cluster.job]


def test_a_node_starts_no_more_workers_than_its_memory_holds(cluster):
    groups = cluster.run(EXPERTS | {"algorithm": "ppo"}, node("laptop", cpus=16, gigabytes=8))
    assert len(groups) == 4 and len(cluster.scheduler.pool.workers) == 8


def test_searches_that_wait_for_a_core_leave_training_alone(cluster):
    (training,) = cluster.run(TRAIN, node("one"))
    groups = cluster.run(EXPERTS | {"priority": 5})
    assert len(groups) == 3 and cluster.groups()[0] is training and training.stop_by is None


def test_a_level_that_waits_for_a_learner_holds_up_no_search(cluster):
    spec = EXPERTS | {"algorithm": {"robustify": True}}
    groups = cluster.run(spec, node("a", "actor", 4), node("b", "learner", 1))
    while searches := [group for group in groups if group.attempt.stage == "search"]:
        for group in searches:
            is_paused = group.attempt.level > 50 and not group.attempt.slices
            ending = Ending("paused") if is_paused else Ending("advanced", "", True, stage="train")
            cluster.scheduler.conclude(group, group.leader, ending)
        groups = cluster.groups()
    stages = cluster.lifecycle.store.run("SELECT DISTINCT stage FROM tasks").fetchall()
    assert [tuple(row) for row in stages] == [("train",)] and len(groups) == 1


def test_a_team_waits_until_it_can_have_all_its_gpus(cluster):
    nodes = node("a", cpus=8, gpus=2), node("b", "learner", gpus=1)
    (single,) = cluster.run(TRAIN, *nodes)
    team = TRAIN | {"resources": {"learners": 8}}
    assert "running with the 3 that fit" in cluster.scheduler.admit(load_spec(team))[0]
    assert cluster.run(team) == [single]
    assert cluster.run(TRAIN) == [single]  # a later job does not starve the team
    cluster.scheduler.conclude(single, single.leader, Ending("finished"))
    (group,) = cluster.groups()
    assert cluster.reserved == ["a", "a", "b"]
    orders = [cluster.scheduler.orders(w).assignments[0] for w in group.workers[:3]]
    assert [(o.rank, o.learners, o.threads) for o in orders] == [(0, 3, 4), (1, 3, 4), (2, 3, 2)]


def test_a_team_that_loses_a_node_saves_and_goes_on_with_the_rest(cluster):
    nodes = [node(name, cpus=1) for name in "abc"]
    (group,) = cluster.run(TRAIN | {"resources": {"learners": 3}}, *nodes)
    cluster.groups(*nodes[:2])
    assert cluster.scheduler.orders(group.leader).assignments[0].stop
    cluster.scheduler.conclude(group, group.leader, Ending("stopped"))
    (again,) = cluster.groups()
    assert cluster.reserved == ["a", "b"]
    assert not {group.leader, *group.followers} & {again.leader, *again.followers}


def test_actors_that_need_a_gpu_share_those_of_their_node(cluster):
    spec = TRAIN | {"resources": {"actor_device": "cuda", "actors": 3}}
    assert not cluster.run(spec, node("cpu", cpus=8))
    with pytest.raises(SpecError, match="no actor node of this cluster has a GPU"):
        cluster.scheduler.admit(load_spec(spec))
    (group,) = cluster.groups(node("cpu", cpus=8), node("gpu", cpus=4, gpus=2))
    assert {actor.node.id for actor in group.actors} == {"gpu"}
    assert [actor.gpu.index for actor in group.actors] == [0, 1, 0]
    assert {cluster.orders(actor).device for actor in group.actors} == {"cuda"}


def test_a_team_survives_a_node_that_held_many_of_its_learners(cluster):
    nodes = [node(name, cpus=16, gpus=8) for name in "ab"]
    (group,) = cluster.run(TRAIN | {"resources": {"learners": 16}}, *nodes)
    cluster.groups(nodes[0])
    cluster.scheduler.conclude(group, group.leader, Ending("stopped"))
    assert len(cluster.groups()[0].followers) == 7 and cluster.state == "running"


def with_code(folder, text, spec=TRAIN):
    (folder / "idea.py").write_text(text)
    spec = load_spec(spec | {"code": folder / "idea.py"})
    store_upload(folder, spec.code.record.upload)
    return spec


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_worker_serves_one_snapshot(cluster, tmp_path, gpus):
    served = []
    for text in (None, "x = 1", "x = 1", "x = 2", "x = 3", None):
        spec = with_code(tmp_path, text) if text else TRAIN
        (group,) = cluster.run(spec, node("one", gpus=gpus))
        served.append({worker.name for worker in group.workers})
        cluster.scheduler.end(group, Ending("finished"))
    assert served[0] == served[1] == served[2]
    assert all(one.isdisjoint(other) for one, other in combinations(served[2:], 2))


def test_workers_whose_snapshot_is_done_with_give_way_to_warm_ones(cluster, tmp_path):
    (group,) = cluster.run(with_code(tmp_path, "", {"env": "procgen/coinrun"}), node("one"))
    for outcome, is_kept in (("failed", True), ("finished", False)):
        cluster.scheduler.end(group, Ending(outcome))
        for worker in group.workers:
            worker.idle_since -= 60
        cluster.scheduler.pool.refresh(cluster.lifecycle.store.has_open_job_with)
        workers = list(cluster.scheduler.pool.workers.values())
        assert len(workers) == 3 and {worker in group.workers for worker in workers} == {is_kept}
        group, *_ = *cluster.groups(), None
    assert {cluster.scheduler.orders(w).expected_env for w in workers} == {"procgen/coinrun"}


def test_an_exception_ends_the_task_once_it_repeats_without_progress(cluster):
    nodes = [node(f"node {number}", cpus=1) for number in range(6)]
    (group,) = cluster.run(TRAIN, *nodes)
    for checkpoint in (0, 100, 200, 200):
        assert cluster.state == "running"
        group.attempt.job.tasks.update(group.attempt.task_id, checkpoint_steps=checkpoint)
        ending = Ending("failed", "idea.py:3: KeyError", place="idea.py:3")
        cluster.scheduler.conclude(group, group.leader, ending)
        group, *_ = *cluster.groups(), None
    assert cluster.lifecycle.job(cluster.job)["error"] == "idea.py:3: KeyError"


def test_timers_slow_down_only_while_nothing_happens(cluster, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now)
    cluster.groups(node("box"))
    assert cluster.scheduler.pace(2) == 2
    now += 60
    cluster.groups()
    now += cluster.scheduler.pace(0) + 0.01
    due = now + cluster.scheduler.pace(2)
    assert 2 < due - now < Settings().worker_timeout / 2
    now += 1
    assert now + cluster.scheduler.pace(2) == pytest.approx(due, abs=1e-6)
    cluster.run(TRAIN)
    assert cluster.scheduler.pace(2) == 2


def test_workers_that_end_while_the_cluster_stops_are_no_fault(tmp_path):
    (group,) = (cluster := Cluster(tmp_path)).run(TRAIN, node("a"))
    cluster.scheduler.drain()
    for worker in reversed(group.workers):
        cluster.scheduler.pool.lose(worker, "died (killed, out of memory)")
    log = [line["message"] for line in group.attempt.job.log_lines(0)]
    assert "the cluster was told to stop" in log[-1] and "died" not in "".join(log)
    assert (cluster.state, group.attempt.job.tasks.first()["failures"]) == ("queued", 0)
    assert not cluster.scheduler.pool.workers


def test_a_node_that_was_cut_off_and_stayed_in_ray_is_used_again(cluster):
    (group,) = cluster.run(TRAIN, node("a", cpus=1), node("b", "actor", cpus=1))
    (cut,) = (actor for actor in group.actors if actor.node.id == "b")
    cut.heard_at -= 2 * Settings().worker_timeout
    (group,) = cluster.groups()
    assert [actor.node.id for actor in group.actors] == ["a"]
    assert cluster.groups() == [group]
    assert sorted(actor.node.id for actor in group.actors) == ["a", "b"]
