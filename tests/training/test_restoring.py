from types import SimpleNamespace

import pytest

from levelfleet.core.errors import TaskError
from levelfleet.training.restoring import start_from_initial_policy
from tests.helpers import assert_same_arrays, make_network, make_task


def records_with(task, network):
    return SimpleNamespace(initial_policy=lambda: task.policy_file(network.weights(), 0))


def test_a_task_takes_over_the_weights_of_its_initial_policy():
    task = make_task("gym/CartPole-v1")
    given, ours = make_network(task, seed=1), make_network(task, seed=2)
    assert start_from_initial_policy(records_with(task, given), ours.load_weights)
    assert_same_arrays(ours.weights(), given.weights())


def test_an_initial_policy_of_another_shape_is_the_tasks_fault_and_no_crash():
    task = make_task("gym/CartPole-v1")
    wider = make_network(make_task("gym/CartPole-v1", network={"name": "mlp", "hidden": 3}))
    with pytest.raises(TaskError, match="cannot open the policy to start from"):
        start_from_initial_policy(records_with(task, make_network(task)), wider.load_weights)
