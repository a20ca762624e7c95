"""PQN (Gallici et al., 2024). The policy head gives Q, and a state's value is its largest.

With those values, the target of Q(λ) is that of generalised advantage estimation.
"""

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from levelfleet.algorithms.agent import Agent, averaged
from levelfleet.algorithms.base import Report
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.captured_step import Progress
from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.engine.optimizers import RAdam
from levelfleet.algorithms.pqn.spec import PQNSpec
from levelfleet.algorithms.samples import Columns, Samples


class PQN(Agent[PQNSpec]):
    is_capturable = True

    def make_optimizers(self) -> dict[str, Optimizer]:
        return {"optimizer": RAdam(self.trained().values())}

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        q = self.network.heads(features)[0]
        return q, q.amax(dim=-1)

    def values(self, observations: np.ndarray) -> Tensor:
        return self.engine.evaluate(observations, lambda _, features: self.heads(features)[1])

    def update(self, batch: Batch, progress: float, rng: np.random.Generator) -> Report:
        spec = self.spec
        minibatches = self.samples(batch, spec.gae_lambda).minibatches(
            spec.minibatches, rng, spec.epochs
        )
        return averaged([self.minimise(self.objective, m, progress, rng) for m in minibatches])

    def objective(self, minibatch: Samples, progress: Progress) -> Term:
        def loss(old: Columns, features: Tensor) -> tuple[Tensor, Metrics]:
            taken = self.heads(features)[0].gather(1, old["actions"].long()[:, None])[:, 0]
            errors = 0.5 * (taken - old["targets"]).square()
            return errors, {"q_loss": errors, "q": taken}

        return minibatch.term(loss)
