"""Every option of an agent either changes what it learns, or is refused."""

import json
from functools import cache

import numpy as np
import pytest

from levelfleet import SpecError, catalogue, load_spec
from levelfleet.spec.job import amend, stored_spec
from tests.helpers import (
    AGENTS,
    one_torch_thread,  # noqa: F401
)
from tests.toys import SMALLEST, Training

MAZE, JOB = "procgen/maze", "j0123456789"
SEARCH = {"kind": "experts", "env": {"id": MAZE, "levels": "0-1"}}
UNUSED = [
    *(("es", option, 0.3) for option in ("entropy", "value_coef", "max_grad_norm", "gamma")),
    ("es", "reward_scale", 2),
    ("es", "bootstrap_time_limits", True),
    ("dqn", "entropy", {"start": 0, "end": 0.1}),
    ("dqn", "value_coef", 1),
    ("trpo", "value_coef", 1),
    ("daac", "value_coef", 1),
    ("ppg_ssl", "value_coef", 1),
    ("rllib/appo", "gae_lambda", 0.5),
    ("rllib/appo", "max_lag", 3),
    ("rllib/impala", "max_lag", 3),
    ("rllib/impala", "envs", 128),
    ("ppg_cluster", "clustering.neighbours", 5),
    ({"name": "dqn", "macros": {"given": [[1, 2]]}}, "macros.longest", 4),
    ({"name": "dqn", "macros": {"replays": JOB}}, "macros.every", 4),
    ({"pse": {"random": True}}, "pse.epsilon", 0.5),
    *(({"name": "bc", "replays": JOB}, each, 0.3) for each in ("gamma", "novelty", "value_coef")),
    ({"name": "bc", "replays": JOB}, "reward", "sign"),
]


@pytest.mark.parametrize(("algorithm", "option", "value"), UNUSED)
def test_an_unused_option_is_refused_in_a_new_spec_and_kept_in_a_stored_one(
    algorithm, option, value
):
    fields = load_spec({"env": MAZE, "algorithm": algorithm}).to_dict()
    part, _, name = option.rpartition(".")
    (fields["algorithm"][part] if part else fields["algorithm"])[name] = value
    with pytest.raises(SpecError, match=f"^algorithm.{option}: has no effect"):
        load_spec(fields)
    stored = stored_spec(json.loads(json.dumps(fields)))
    assert amend(stored, {"steps": 5}).algorithm == stored.algorithm


def test_it_is_refused_in_a_sweep_and_on_a_resume_and_is_not_listed():
    sweep = {"algorithm": {"entropy": 0.1}, "matrix": {"algorithm.name": ["ppo", "dqn"]}}
    with pytest.raises(SpecError, match=r"^jobs\..*algorithm\.entropy: has no effect on dqn"):
        load_spec({"env": MAZE} | sweep)
    with pytest.raises(SpecError, match="has no effect on es"):
        amend(load_spec({"env": MAZE, "algorithm": "es"}), ["algorithm.entropy=0.1"])
    options = {entry.name: entry.options for entry in catalogue()["agents"]}
    assert "entropy" in options["ppo"] and "entropy" not in options["dqn"]


def test_search_takes_ppos_options_only_to_robustify():
    for changes in ({"noise": 0.2}, {"learning_rate": 1e-3}):
        with pytest.raises(SpecError, match="robustify is off"):
            load_spec(SEARCH | {"algorithm": changes})
        assert load_spec(
            SEARCH | {"algorithm": changes | {"robustify": True}}
        ).algorithm.robustification
    for spec in (SEARCH, {"env": MAZE}):
        with pytest.raises(SpecError, match=r"^stop_when_solved: has no effect"):
            load_spec(spec | {"stop_when_solved": False})


OTHER_VALUES = {
    "rows": 70, "key_size": 3, "neighbours": 2, "delta": 1, "table_rate": 0.9,
    "learning_rate": 0.003, "entropy": 0.3, "gamma": 0.5, "value_coef": 3, "max_grad_norm": 1e-3,
    "reward": "sign", "reward_scale": 30, "novelty": 1, "bootstrap_time_limits": False,
    "epsilon": 0.5, "epochs": 3, "minibatches": 4, "gae_lambda": 0.1, "clip_range": 1e-3,
    "value_clip": 1e-5, "optimizer": "rmsprop", "rho_limit": 0.5, "trace_limit": 0.5,
    "max_kl": 0.1, "damping": 1, "iterations": 1, "curvature_share": 1, "policy_updates": 3,
    "aux_epochs": 2, "aux_rollouts": 2, "clone_coef": 50, "value_epochs": 2, "value_every": 2,
    "advantage_coef": 5, "batch": 8, "capacity": 128, "warm_up": 100, "target_every": 1,
    "n_step": 1, "double": False, "dueling": False, "priority_exponent": 0.1,
    "importance_exponent": 1, "macros": [[0, 1]], "inner_updates": 3, "inner_levels": 2,
    "meta_rate": 0.1, "sigma": 0.5, "weight_decay": 0.5, "episodes": 2, "envs": 8, "rollout": 24,
    "trees": 3, "depth": 2, "shrinkage": 0.5, "min_leaf": 20, "feature_share": 0.3, "pool": 3,
    "target_kl": 0.001, "max_step": 0.01, "huber": 1e-3, "rmsprop_epsilon": 10,
}  # fmt: skip
# These say how actors feed the learner.
NOT_OF_THE_UPDATE = {"name", "overlap", "batch_envs", "max_lag"}
# These name users' code, and have tests of their own.
OWN = {"losses", "bonuses"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(AGENTS.keys() - {"bc", "search"}))
def test_every_option_that_is_accepted_changes_the_weights(name):
    section = AGENTS[name]
    smallest = {key: value for key, value in SMALLEST.items() if key in section.model_fields}
    smallest |= {"name": name} | ({"learning_rate": 0.03} if section.has_network else {})
    env = {"id": "gym/Plane-v0", "options": {"goal": [1, 1]}, "max_episode_steps": 5}
    if name in ("dqn", "nec", "pqn"):
        env = {"id": "gym/Lock-v0", "max_episode_steps": 5}
        smallest |= {"reward": "normalize"}
    if name == "tree_a2c":
        env = {"id": "gym/CartPole-v1", "max_episode_steps": 12}
        smallest |= {"reward": "normalize"}
    if name == "impala":
        smallest |= {"optimizer": "rmsprop"}
    if name == "es":
        smallest |= {"envs": 16}

    @cache
    def weights(option, env_id=env["id"]):
        changes = {option: OTHER_VALUES[option]} if option else {}
        changes |= {"optimizer": "adam"} if (name, option) == ("impala", "optimizer") else {}
        training = Training(env if env_id == env["id"] else env_id, smallest | changes).run(3)
        return np.concatenate([each.ravel() for each in training.agent.acting_weights().values()])

    for option in section.model_fields.keys() - NOT_OF_THE_UPDATE - OWN - section.refuses.keys():
        if option in section.never_uses:
            with pytest.raises(SpecError, match="has no effect"):
                weights(option)
        else:
            where = ("gym/CartPole-v1",) if option in ("epsilon", "inner_levels") else ()
            if (name, option) == ("es", "rollout"):  # only the members' ranks count
                where = ("gym/Pendulum-v1",)
            where = {"pool": ("gym/Panel-v0",)}.get(option, where)
            if (name, option) == ("tree_a2c", "novelty"):  # no state of CartPole comes twice
                where = ("gym/Lock-v0",)
            assert not np.array_equal(weights(option, *where), weights(None, *where)), option
