"""A captured step, through the recorder."""

import pytest
import torch

from levelfleet.core.errors import TaskError
from levelfleet.core.spaces import Spaces
from levelfleet.policies.cuda.capture import Captured, captures
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.spec.networks import NatureSpec

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "recorder")


def captured(step, state=()):
    warnings = []
    return Captured(
        step, name="it", device=CPU, warn=warnings.append, state=lambda: state
    ), warnings


def test_a_replay_takes_new_data_and_changes_state_once_without_running_python():
    total, runs = torch.zeros(3), []

    def step(inputs):
        runs.append(1)
        return {"twice": 2 * total.add_(inputs["x"])}

    run, warnings = captured(step, [total])
    for count in range(1, 6):
        runs.clear()
        assert run({"x": torch.full((3,), float(count))})["twice"][0] == count * (count + 1)
    assert run.graphs and not runs and not warnings


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads a value back"),
        (lambda x: x if x.sum() > 0 else -x, "reads a value back"),
        (lambda x: x * x.tolist()[0], "reads a value back"),
        (lambda x: x * float(x.numpy()[0]), "reads a value back"),
        (lambda x: x[x > 1], "depends on the data"),
        (lambda x: x.unique(), "depends on the data"),
        (lambda x: x + torch.tensor([1.0, 2.0, 3.0]), "host's data"),
        (lambda x: x + 0 * torch.rand(3), "random"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_graph_forbids_runs_eagerly_and_is_reported(function, cause, mode):
    calls = torch.zeros(())

    def step(inputs):
        calls.add_(1)
        return {"y": function(inputs["x"])}

    run, warnings = captured(step, [calls])
    with mode():
        for x in (torch.tensor([1.0, 2, 3]), torch.tensor([-4.0, -4, 2])):
            assert torch.equal(run({"x": x})["y"], function(x))
    assert calls == 2 and not run.graphs
    assert len(warnings) == 1 and cause in warnings[0]


def test_a_frozen_number_is_found_though_it_moves_the_state_but_little():
    weights, rate = torch.ones(20), [1e-4]
    run, warnings = captured(lambda i: {"x": weights.add_(i["x"], alpha=rate[0])[:0]}, [weights])
    run({"x": torch.ones(20)})
    rate[0] = 2e-4
    run({"x": torch.ones(20)})
    assert weights[0].item() == pytest.approx(1.0003, abs=1e-6)
    assert not run.graphs and "differs from the eager step" in warnings[0]


def test_state_that_is_replaced_between_calls_is_captured_anew():
    state = [torch.zeros(2)]
    run, warnings = captured(lambda inputs: {"y": state[0].add_(inputs["x"])}, state)
    for _ in range(3):
        run({"x": torch.ones(2)})
    state[0] = torch.full((2,), 10.0)
    assert run({"x": torch.ones(2)})["y"].tolist() == [11, 11]
    assert run.graphs and not warnings


def test_any_number_of_shapes_is_right():
    run, warnings = captured(lambda inputs: {"sum": inputs["x"].sum()})
    for size in [*range(1, 12)] * 3:
        assert run({"x": torch.ones(size)})["sum"] == size
    assert not warnings


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_network_with_memory_replays(mode):
    network = ActorCritic(
        NatureSpec(name="nature", core="lstm"), Spaces((64, 64, 3), "uint8", 5), 1
    )

    def step(inputs):
        features = network.encode(inputs["stacks"])
        features, memory = network.step(features, inputs["memory"], inputs["memory"])
        return {"outputs": network.heads(features)[0], "memory": memory}

    run, warnings = captured(step)
    with mode():
        for _ in range(4):
            inputs = {
                "stacks": torch.randint(256, (16, 1, 64, 64, 3), dtype=torch.uint8),
                "memory": torch.randn(16, network.memory_size),
            }
            torch.testing.assert_close(run(inputs), step(inputs))
    assert run.graphs and not warnings


def test_a_cpu_is_eager_by_default_and_a_wrong_choice_is_named(monkeypatch):
    monkeypatch.delenv("LEVELFLEET_CAPTURE")
    run, warnings = captured(lambda inputs: {"y": inputs["x"][inputs["x"] > 0]})
    assert run({"x": torch.ones(2)})["y"].tolist() == [1, 1]
    assert not (captures(CPU) or run.graphs or warnings)
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "yes")
    with pytest.raises(TaskError, match="LEVELFLEET_CAPTURE is 'yes'"):
        captures(CPU)
