"""Makes the agent that a spec names as `module:Class`."""

from copy import deepcopy
from typing import Any

from levelfleet.algorithms.base import BaseAgent, Setup
from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.policies.networks.seeding import seeded_globals


def make_agent(setup: Setup) -> BaseAgent[Any]:
    spec = setup.job.algorithm
    options = {option: deepcopy(getattr(spec, option)) for option in spec.own_options}
    with seeded_globals(int(setup.rng("agent", 0).integers(2**32))):
        agent = load(spec.name)(setup, **options)
    if not hasattr(agent, "setup"):
        raise CodeError(f"{spec.name}.__init__ must call super().__init__(setup)")
    return agent
