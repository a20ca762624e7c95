"""The learner's and the actor's devices. These need neither Ray nor a simulator."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.synthetic import synthetic_unrolls
from levelfleet.algorithms.batch import Batch
from levelfleet.policies import devices
from levelfleet.policies.inference import Inference, Inputs
from levelfleet.spec.job import load_spec
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from tests.gpu.conftest import no_cuda

AGENTS = ["ppo", "appo", "impala"]


def make_task(name="ppo", network="nature", **options):
    options |= {"name": name, "envs": 4, "rollout": 6, "max_grad_norm": 1e9}
    options |= {} if name == "impala" else {"epochs": 1, "minibatches": 1}
    env = {"id": "procgen/maze", "frame_stack": 2, "max_episode_steps": 9}
    return Task(load_spec({"env": env, "algorithm": options, "network": network}))


def make_agent(task, device="cpu", micro_batch=128, precision="float32", threads=1, warn=print):
    resources = task.spec.resources.model_copy(update={"micro_batch": micro_batch})
    task = Task(task.spec.model_copy(update={"precision": precision, "resources": resources}))
    records = SimpleNamespace(log=lambda _, text: warn(text), read_file=None)
    with patch("levelfleet.training.learner.trainer.pick_device", torch.device):  # allows meta
        return Trainer(task, records, lambda: None, device=device, threads=threads).agent


def update(agent, task):
    batch = Batch(synthetic_unrolls(task))
    agent.engine.load(batch)
    return agent.update(batch, 0.0, np.random.default_rng(0))


def gradient_error(agent, task):
    """Against one float32 update on the CPU's own path. Adam's first moment is the gradient's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LEVELFLEET_CAPTURE", raising=False)
        plain = make_agent(task)
    update(plain, task)
    ours, theirs = (
        np.concatenate([a.ravel() for name, a in each.state().items() if name.endswith("exp_avg")])
        for each in (agent, plain)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.3)])
@pytest.mark.parametrize(
    ("name", "network"), [("ppo", "nature"), ("appo", "impala"), ("impala", "nature")]
)
def test_each_device_and_precision_gives_the_plain_gradient(
    device, name, network, precision, tolerance
):
    task = make_task(name, network)
    agent = make_agent(task, device, precision=precision, micro_batch=14, warn=pytest.fail)
    update(agent, task)
    assert gradient_error(agent, task) < tolerance


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_an_agent_moves_to_a_device_and_back(device, optimizer):
    task = make_task("impala", {"name": "nature", "dropout": 0.1}, optimizer=optimizer)
    agent = make_agent(task)
    update(agent, task)
    for place in (device, "cpu"):
        state, agent = agent.state(), make_agent(task, place)
        agent.load_state(state)
        assert all(np.array_equal(array, state[name]) for name, array in agent.state().items())
        assert all(value.isfinite() for value in update(agent, task).values())


def limit_memory(agent, observations):
    encode = agent.network.encode

    def limited(stacks):
        if len(stacks) > observations:
            raise torch.OutOfMemoryError("out of memory")
        return encode(stacks)

    agent.network.encode = limited


@pytest.mark.parametrize("name", AGENTS)
def test_running_out_of_memory_shrinks_the_micro_batch_and_keeps_the_gradient(device, name):
    task, warnings = make_task(name), []
    agent = make_agent(task, device, warn=warnings.append)
    limit_memory(agent, 9)
    update(agent, task)
    assert "out of memory; going on with micro-batches of" in warnings[-1]
    assert gradient_error(agent, task) < 5e-3
    limit_memory(agent, 0)
    with pytest.raises(torch.OutOfMemoryError):
        update(agent, task)


@pytest.mark.parametrize("name", AGENTS)
def test_an_update_reads_nothing_back_from_its_device(name):
    """Tensors on the meta device have no values, so any such read raises."""
    task = make_task(name)
    agent = make_agent(task, "meta")
    agent.optimizers["optimizer"] = torch.optim.SGD(agent.network.parameters())  # no fused Adam
    assert all(value.is_meta for value in update(agent, task).values())


@pytest.mark.gpu
@no_cuda
@pytest.mark.parametrize("name", AGENTS)
def test_an_update_never_waits_for_the_gpu(name):
    task = make_task(name)
    agent = make_agent(task, "cuda", precision="auto")
    update(agent, task), update(agent, task)  # these check the graph
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(value.is_cuda for value in update(agent, task).values())
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_frames_reach_the_device_in_parts_and_stay_in_one_buffer(device, monkeypatch):
    monkeypatch.setattr("levelfleet.algorithms.engine._BYTES_SENT_AT_ONCE", 5 * 64 * 64 * 3)
    task = make_task()
    engine, addresses = make_agent(task, device, threads=2).engine, set()
    for seed in range(2):
        unrolls = synthetic_unrolls(task, seed) * 2
        engine.load(Batch(unrolls, merges=False))
        frames = np.concatenate([unroll.arrays["frames"] for unroll in unrolls])
        assert np.array_equal(engine.frames[: len(frames)].cpu(), frames)
        addresses.add(engine.frames.data_ptr())
    engine.close()
    assert len(addresses) == 1


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("network", ["nature", "impala", "mlp"])
def test_an_actor_infers_with_the_newest_weights(device, network, precision, tolerance):
    task = make_task(network=network)
    plain, stacks = task.new_network(), Batch(synthetic_unrolls(task)).sample_stacks(8)
    warnings, blank = [], np.zeros((len(stacks), 16), np.float32)
    inference = Inference(task.new_policy(), torch.device(device), precision, warnings.append)
    inputs = Inputs(stacks, blank[:, :0], np.ones(len(stacks), bool), blank)
    for _ in range(3):
        plain.load_weights({name: -array for name, array in plain.weights().items()})
        inference.load(plain.weights())
        with torch.inference_mode():
            expected = plain.heads(plain.encoder(plain.prepare(torch.from_numpy(stacks))))[1]
        error = np.abs(inference.begin(0)([inputs])["values"] - expected.numpy()).max()
        assert error < tolerance and not warnings


@pytest.mark.parametrize("in_hardware", [True, False])
def test_auto_takes_bfloat16_only_in_hardware(in_hardware, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: in_hardware)
    cpu, names = torch.device("cpu"), ("auto", "float32", "bfloat16")
    assert [devices.uses_bfloat16(name, cpu) for name in names] == [in_hardware, False, True]


@pytest.mark.slow
def test_these_tests_and_the_learner_benchmark_need_no_cluster_or_simulator():
    heavy = ("ray", "grpc", "redis", "procgen", "gym3", "ale_py", "gymnasium", "psutil")
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({heavy})); "
        "import tests.gpu.test_devices; runpy.run_module('benchmarks.learner', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--smoke"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "times the plain loop" in done.stdout, done.stderr
