"""Behaviour cloning alone. The rollouts are not learnt from; they only show the return."""

import numpy as np

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.bc.spec import BCSpec


class BehaviourCloning(Agent[BCSpec]):
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        return averaged([self.descend([], progress, rng) for _ in range(self.spec.minibatches)])
