"""Where actors go, which cores they get, and how jobs share a GPU."""

from collections import Counter

import pytest
import torch

from levelfleet import load_spec
from levelfleet.coordinator.profiles import profile_job
from levelfleet.coordinator.scheduling.footprints import network_size
from levelfleet.core.records import Ending, Progress
from levelfleet.core.unroll import TIMERS
from levelfleet.training.task import Task
from tests.fleet import EXPERTS, TRAIN, Cluster, node

BOX = node("box", cpus=16, gpus=1, gigabytes=100)


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def layout(cluster, group):
    """Each actor's node, device, cores and number of shards."""
    roster, shards = cluster.orders(group.leader).roster, group.attempt.training.shards
    played = Counter(roster[shard % len(roster)] for shard in range(shards))
    orders = {actor: cluster.orders(actor) for actor in group.actors}
    return [(a.node.id, o.device, o.threads, played[a.name]) for a, o in orders.items()]


def run_many(cluster, count, *nodes, spec=TRAIN):
    cluster.groups(*nodes)
    for _ in range(count):
        cluster.run(spec)
    return cluster.groups()


def waits(cluster):
    return [each.waiting for each in cluster.scheduler.activities().values() if each.waiting]


def finish(cluster, groups):
    for group in groups:
        cluster.scheduler.conclude(group, group.leader, Ending("finished"))


def test_a_lone_gpu_machine_runs_one_learner_and_one_actor_on_all_its_cores(cluster):
    (group,) = cluster.run(TRAIN, BOX)
    assert cluster.orders(group.leader).device == "cuda"
    assert layout(cluster, group) == [("box", "cuda", 16, 4)]
    assert set(cluster.scheduler.pool.workers.values()) == set(group.workers)


@pytest.mark.parametrize(
    ("changes", "learner", "actors"),
    [
        ({"resources": {"device": "cpu"}}, "cpu", [("box", "cpu", 4, 1)] * 4),
        ({"resources": {"actor_device": "cpu"}}, "cuda", [("box", "cpu", 4, 1)] * 4),
        ({"resources": {"actors": 2}}, "cuda", [("box", "cuda", 8, 2)] * 2),
        ({"resources": {"device": "cpu", "actor_device": "cuda"}}, "cpu", [("box", "cuda", 16, 4)]),
        ({"algorithm": "es"}, "cuda", [("box", "cpu", 1, 4)] * 16),
    ],
)
def test_the_spec_changes_that(cluster, changes, learner, actors):
    cluster.run(TRAIN | changes, BOX)
    (group,) = cluster.groups()
    assert (cluster.orders(group.leader).device, layout(cluster, group)) == (learner, actors)


def test_experts_learn_on_the_gpu_and_act_on_a_core_each(cluster):
    groups = run_many(cluster, 1, BOX, spec=EXPERTS | {"algorithm": "ppo"})
    assert [group.leader.gpu is not None for group in groups] == [True] * 16
    assert all(layout(cluster, group) == [("box", "cpu", 1, 1)] for group in groups)


def test_cores_follow_as_jobs_come_and_go(cluster):
    def cores():
        return [[cluster.orders(a).threads for a in group.actors] for group in cluster.groups()]

    (first,) = cluster.run(TRAIN, node("cpu", cpus=32))
    assert cores() == [[8, 8, 8, 8]]
    revision = first.actors[0].revision
    run_many(cluster, 2)
    assert cores() == [[3, 3, 3, 2], [3, 3, 3, 2], [3, 3, 2, 2]]
    assert first.actors[0].revision > revision
    finish(cluster, cluster.groups()[1:])
    cluster.run(EXPERTS | {"env": {"id": "procgen/maze", "levels": "0-7"}})
    assert cores()[0] == [6, 6, 6, 6]


def test_hosts_get_shards_by_their_cores(cluster):
    spec = TRAIN | {"resources": {"shard_size": 8}}
    cluster.run(spec, node("box", cpus=24, gpus=1), node("cpu", cpus=8), node("tiny", cpus=1))
    (group,) = cluster.groups()
    assert layout(cluster, group) == [("box", "cuda", 24, 6), *[("cpu", "cpu", 4, 1)] * 2]


def test_cpu_containers_beside_the_gpus_container_are_left_idle(cluster):
    others = [node(f"box/{number}", "actor", cpus=16) for number in range(2)]
    cluster.run(TRAIN, node("box/gpu", cpus=16, gpus=1), *others)
    assert layout(cluster, cluster.groups()[0]) == [("box/gpu", "cuda", 16, 4)]


def test_a_gpu_that_hosts_no_actors_gets_them_on_cpus(cluster):
    (group,) = cluster.run(TRAIN, node("gpu", "learner", gpus=1), node("cpu", "actor", cpus=8))
    assert layout(cluster, group) == [("cpu", "cpu", 2, 1)] * 4


def test_a_job_spreads_to_an_idle_gpu_host_and_not_to_a_busy_one(cluster):
    first, second = run_many(cluster, 2, BOX, node("other", cpus=16, gpus=1))
    assert [actor.node.id for actor in first.actors] == ["box", "other"]
    assert [actor.gpu for actor in second.actors] == [second.leader.gpu]


def test_jobs_spread_over_gpus_and_each_actor_stays_with_its_learner(cluster):
    cluster.foreign_gigabytes[0] = 30
    groups = run_many(cluster, 5, node("box", cpus=16, gpus=3))
    assert [group.leader.gpu.index for group in groups] == [1, 2, 0, 1, 2]
    assert all([actor.gpu for actor in group.actors] == [group.leader.gpu] for group in groups)


def test_a_lost_gpu_actor_is_replaced_on_the_same_gpu(cluster):
    (group,) = cluster.run(TRAIN, node("box", cpus=16, gpus=2))
    (lost,) = group.actors
    cluster.scheduler.pool.lose(lost, "died")
    assert [(actor is lost, actor.gpu) for actor in group.actors] == [(False, lost.gpu)]
    assert layout(cluster, group) == [("box", "cuda", 16, 4)]


def test_sixteen_games_share_a_large_card_in_processes_of_their_own(cluster):
    groups = run_many(cluster, 17, BOX)
    assert len({worker for group in groups for worker in group.workers}) == 32
    assert all(layout(cluster, group) == [("box", "cuda", 1, 4)] for group in groups)
    assert waits(cluster) == ["waiting for a core: box has 16, and 16 learners on GPUs"]


@pytest.mark.parametrize(("card", "foreign", "running"), [(8.5, 0, 2), (8.5, 4, 1), (80, 40, 9)])
def test_a_card_takes_what_fits_and_the_rest_say_why_they_wait(cluster, card, foreign, running):
    cluster.card_gigabytes, cluster.foreign_gigabytes[0] = card, foreign
    groups = run_many(cluster, 16, BOX)
    assert len(groups) == running
    first, *rest = waits(cluster)
    assert first.startswith("waiting for GPU memory: it needs about 3.8 GB, and cuda:0 on box has")
    assert ("other programs" in first) == bool(foreign)
    assert rest == ["waiting for room on a GPU, behind another job"] * (15 - running)
    finish(cluster, groups[:1])
    assert len(cluster.groups()) == running


def test_a_job_that_exceeds_the_card_runs_alone_unless_another_program_fills_it(cluster):
    cluster.card_gigabytes, cluster.foreign_gigabytes[0] = 8, 7.5
    large = TRAIN | {"network": {"name": "impala", "width": 8}}
    assert not run_many(cluster, 2, BOX, spec=large)
    assert waits(cluster)[0].endswith("left beside other programs (7.5 GB)")
    cluster.foreign_gigabytes[0] = 1
    cluster.groups()
    (group,) = cluster.groups()
    assert layout(cluster, group) == [("box", "cuda", 16, 4)]


def test_a_job_that_takes_more_than_its_estimate_is_counted_so(cluster):
    cluster.card_gigabytes = 16
    (group,) = run_many(cluster, 1, BOX)
    cluster.reserved_gigabytes[group.leader] = 9
    assert len(run_many(cluster, 3)) == 2
    assert "other programs" not in waits(cluster)[0]


def test_the_hosts_memory_limits_jobs_too(cluster):
    assert len(run_many(cluster, 8, node("box", cpus=16, gpus=1, gigabytes=14))) == 4
    assert waits(cluster)[0].startswith("waiting for memory: it needs about 3.4 GB, and box has")


def test_idle_contexts_give_way_to_a_job_and_go_in_time(cluster, monkeypatch):
    cluster.card_gigabytes, workers = 16, cluster.scheduler.pool.workers
    groups = run_many(cluster, 3, BOX)
    cluster.reserved_gigabytes = dict.fromkeys(workers.values(), 0)
    finish(cluster, groups)
    (large,) = run_many(cluster, 1, spec=TRAIN | {"network": {"name": "impala", "width": 6}})
    idle = [worker for worker in workers.values() if worker not in large.workers]
    assert 0 < len(idle) < 4 and sum(w.gpu_bytes for w in idle) <= large.leader.gpu.room
    finish(cluster, [large])
    monkeypatch.setattr("levelfleet.coordinator.scheduling.pool._GPU_IDLE_SECONDS", -1)
    cluster.groups()
    assert sorted(worker.role for worker in workers.values()) == ["actor", "learner"]


def test_a_job_of_higher_priority_takes_only_the_memory_that_it_needs(cluster):
    cluster.card_gigabytes = 8.5
    kept, yielding = run_many(cluster, 2, BOX)
    cluster.run(TRAIN | {"priority": 1})
    cluster.scheduler.conclude(yielding, yielding.leader, Ending("stopped"))
    assert [group.attempt.spec.priority for group in cluster.groups()] == [0, 1]
    assert kept.stop_by is None and yielding.stop_by is not None


def test_a_card_that_admits_one_process_is_left_to_one_learner(cluster):
    cluster.is_exclusive = True
    (group,) = cluster.run(TRAIN, BOX)
    cluster.groups()
    assert cluster.orders(group.leader).stop
    cluster.scheduler.conclude(group, group.leader, Ending("stopped"))
    (group,) = run_many(cluster, 1)
    assert group.leader.gpu.workers == [group.leader]
    assert layout(cluster, group) == [("box", "cpu", 4, 1)] * 4


def test_status_shows_the_device_that_a_worker_reports(cluster):
    def devices():
        cluster.groups()
        return [worker.device for worker in cluster.scheduler.activities()[cluster.job].workers]

    (group,) = cluster.run(TRAIN, BOX)
    assert devices() == ["", ""]
    cluster.reserved_gigabytes[group.leader], group.attempt.steps_per_second = 1, 100
    assert devices() == ["cuda:0", "cpu"]


@pytest.mark.parametrize(
    ("device", "overlap", "bottleneck", "advice"),
    [
        ("cpu", False, "learner", "give the learner a GPU"),
        ("cuda", False, "learner", "set algorithm.overlap: true"),
        ("cuda", True, "actors", "raise algorithm.envs"),
    ],
)
def test_a_profiles_advice_fits_the_device(cluster, device, overlap, bottleneck, advice):
    (group,) = cluster.run(TRAIN | {"algorithm": {"overlap": overlap}}, BOX)
    spent = dict.fromkeys((*TIMERS, "publish", "batch"), 0) | {
        "update": 6,
        "wait": 4,
        "inference": 3,
    }
    row = {"steps": 1, "time": 0, "seconds": 10} | {f"{n}_seconds": s for n, s in spent.items()}
    cluster.lifecycle.begin(group.attempt, 0, {"device": device})
    cluster.lifecycle.report(group.attempt, Progress(1, None, 1, [row], 0))
    profile = profile_job(cluster.lifecycle.job(cluster.job))
    assert profile.bottleneck == bottleneck and profile.advice.startswith(advice)


@pytest.mark.parametrize("env", ["procgen/maze", "atari/pong"])
@pytest.mark.parametrize("name", ["impala", "nature", "mlp"])
def test_estimates_cover_what_a_network_keeps_for_its_backward_pass(env, name):
    spec = load_spec({"env": env, "network": name, "precision": "float32"})
    task, kept = Task(spec), {}
    network, shape = task.new_network(), (spec.env.frame_stack, *task.layout.spaces.frame_shape)
    weights = sum(each.numel() for each in network.parameters())

    def keep(tensor):
        if len(tensor) == 7:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.encoder(network.prepare(torch.zeros(7, *shape, dtype=torch.uint8)))
    size = network_size(spec, has_bfloat16=False)
    assert 1 < size.sample_bytes / (sum(each.nbytes for each in kept.values()) / 7) < 3
    assert size.weights == pytest.approx(weights, rel=0.5)
