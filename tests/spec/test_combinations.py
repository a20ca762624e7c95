"""Any mix of agent, parts, network and env is either refused, or trains and plays."""

import random

import numpy as np
import pytest

from levelfleet import SpecError
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.policies.playing import play
from tests.helpers import (
    AGENTS,
    one_torch_thread,  # noqa: F401
)
from tests.toys import SMALLEST, Training

ENVS = [
    {"id": "procgen/maze", "max_episode_steps": 5, "frame_stack": 2},
    {"id": "gym/Panel-v0", "frame_stack": 2},
    {"id": "gym/Plane-v0", "max_episode_steps": 5},
    {"id": "gym/Blackjack-v1", "levels": "0-5"},
]
PARTS = dict.fromkeys(("rnd", "diayn", "curl", "drac", "bisimulation"), True)
PARTS |= {"epsilon": 0.2, "clustering": {"window": 2, "predict": "nearest"}}
NETWORK = {"core": "gru", "critic": "separate", "normalize": True, "center": True, "dropout": 0.1}


@pytest.mark.slow
def test_what_passes_validation_runs():
    rng, ran = random.Random(0), set()
    for name in sorted(AGENTS.keys() - {"bc", "search"}) * 8:
        options = {k: v for k, v in SMALLEST.items() if k in AGENTS[name].model_fields}
        options |= dict(rng.sample(list(PARTS.items()), rng.randrange(3)))
        network = {k: v for k, v in NETWORK.items() if rng.random() < 0.2}
        env, options = rng.choice(ENVS), options | {"name": name, "envs": 2, "rollout": 6}
        network |= {"name": "nature" if "maze" in env["id"] else "mlp", "hidden": 8}
        try:
            training = Training(env, options, network if AGENTS[name].has_network else None)
        except SpecError:
            continue
        assert np.isfinite(list(training.run(2).rows[-1].values())).all(), (env, options, network)
        spec, starts = training.task.spec.env, [Start(1, 0), Start(2, 0)]
        assert len(play(training.policy(), spec, starts, PlaySettings(epsilon=0.3))) == 2
        ran.add(name)
    assert len(ran) >= 9
