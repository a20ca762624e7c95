"""The learner's and the actor's devices. These need neither Ray nor a simulator.

A test that takes `device` also runs on the CPU, so that it cannot rot where there is no GPU.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.synthetic import synthetic_unrolls
from levelfleet.algorithms.agent import agent_class
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine
from levelfleet.networks import devices
from levelfleet.policies.eager import Inputs
from levelfleet.policies.inference import Inference
from levelfleet.spec import load_spec
from levelfleet.task import Task

AGENTS = ["ppo", "appo", "impala"]
no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, no_cuda])])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


def make_task(name="ppo", network="nature", **options):
    options |= {"name": name, "envs": 4, "rollout": 6, "max_grad_norm": 1e9}
    options |= {} if name == "impala" else {"epochs": 1, "minibatches": 1}
    env = {"id": "procgen/maze", "frame_stack": 2, "max_episode_steps": 9}
    return Task(load_spec({"env": env, "algorithm": options, "network": network}))


def make_agent(task, device="cpu", **options):
    options = {"micro_batch": 128, "precision": "float32"} | options
    engine = Engine(task.new_network(), torch.device(device), **options)
    return agent_class(task.spec.algorithm)(task.spec.algorithm, engine)


def update(agent, task):
    batch = Batch(synthetic_unrolls(task))
    agent.engine.load(batch)
    return agent.update(batch, 0.0, np.random.default_rng(0))


def gradient_error(agent, task):
    """Against one float32 update on the CPU."""
    plain = make_agent(task)
    update(plain, task)
    ours, theirs = (
        torch.cat([p.grad.cpu().flatten() for p in each.network.parameters()])
        for each in (agent, plain)
    )
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.3)])
@pytest.mark.parametrize(
    ("name", "network"), [("ppo", "nature"), ("appo", "impala"), ("impala", "nature")]
)
def test_each_device_and_precision_gives_the_plain_gradient(
    device, name, network, precision, tolerance
):
    task = make_task(name, network)
    agent = make_agent(task, device, precision=precision, micro_batch=5)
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


@pytest.mark.slow
def test_a_compiled_encoder_gives_the_plain_gradient(device, monkeypatch):
    if device == "cpu":  # traced in the same way, without the minute that generating code takes
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **o: compile_(f, backend="aot_eager", **o))
    task, warnings = make_task(), []
    agent = make_agent(task, device, compiled=True, warn=warnings.append)
    update(agent, task)
    assert not warnings
    assert gradient_error(agent, task) < 5e-3


@pytest.mark.gpu
@no_cuda
@pytest.mark.parametrize("network", ["nature", "impala"])
def test_a_long_jobs_defaults_compile_on_the_gpu(network):
    task, warnings = make_task(network=network), []
    agent = make_agent(task, "cuda", precision="auto", compiled=True, warn=warnings.append)
    update(agent, task)
    assert not warnings and gradient_error(agent, task) < 0.3


def test_training_goes_on_eagerly_when_compiling_fails(monkeypatch):
    def broken(stacks):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    task, warnings = make_task(), []
    agent = make_agent(task, compiled=True, warn=warnings.append)
    update(agent, task)
    assert warnings == ["torch.compile failed, so training is slower: no C compiler"]
    assert gradient_error(agent, task) == 0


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
    update(agent, task)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(value.is_cuda for value in update(agent, task).values())
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_frames_kept_on_a_device_give_the_same_gradient(monkeypatch):
    monkeypatch.setattr("levelfleet.algorithms.engine._CUDA_SIZE_STEP", 4)
    task = make_task()
    agent, batch = make_agent(task), Batch(synthetic_unrolls(task) * 2)
    agent.engine._on_cpu = False
    agent.engine.load(batch)
    assert np.array_equal(agent.engine._frames, batch.frames.gather(range(len(batch.frames))))
    update(agent, task)
    assert gradient_error(agent, task) < 1e-5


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
