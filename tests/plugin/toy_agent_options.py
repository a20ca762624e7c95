"""The options of a toy agent and a toy part. Checking a spec reads them, so they need no torch."""

from typing import Any, ClassVar

from levelfleet.spec.agents import BaseAgentSpec
from levelfleet.spec.parts import PartSpec
from levelfleet.spec.values import Fraction

ENTRY_POINTS = f"""
[levelfleet.agents]
tabular_q = {__name__}:TabularQSpec
[levelfleet.parts]
action_guess = {__name__}:ActionGuessSpec
"""


class TabularQSpec(BaseAgentSpec):
    """Q-learning in a table, for envs whose observation is one of a few states."""

    implementation = "tests.plugin.toy_agents:TabularQ"
    policy = "tests.plugin.toy_agents:TablePolicy"
    presets: ClassVar = {"gym": {"envs": 8, "rollout": 32, "gamma": 0.9, "epsilon": 0.5}}
    never_uses: ClassVar = {"bootstrap_time_limits": "it skips the last step before a time limit"}
    is_discrete_only = True

    step_size: Fraction = 0.5
    """The share of its error by which an entry moves."""

    def policy_bytes(self, job: Any) -> int:
        return 4 * job.env.spaces.frame_shape[0] * job.env.spaces.actions


class ActionGuessSpec(PartSpec):
    """The features should tell which action was taken."""

    implementation = "tests.plugin.toy_agents:ActionGuess"
    is_discrete_only = True

    smoothing: Fraction = 0.0
    """Label smoothing."""
