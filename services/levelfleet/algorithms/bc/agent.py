"""Behaviour cloning alone. The rollouts are not learnt from; they only show the return."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.bc.spec import BCSpec
from levelfleet.algorithms.engine import Term
from levelfleet.algorithms.parts.demonstrations import Demonstrations
from levelfleet.algorithms.samples import Samples
from levelfleet.algorithms.steps import Steps


class BehaviourCloning(Agent[BCSpec]):
    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        return averaged([self.descend([], progress, rng) for _ in range(self.spec.minibatches)])

    def steps_of(self, terms: Sequence[Term], minibatch: Samples | None) -> Steps:
        cloning = next(term for term in terms if isinstance(term.source, Demonstrations))
        return cast(Demonstrations, cloning.source).take(cloning.observations, self.engine)
