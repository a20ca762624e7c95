"""Random network distillation (Burda et al., 2019)."""

import numpy as np
from torch import Tensor, nn

from levelfleet.algorithms.engine import Metrics, Term
from levelfleet.algorithms.parts.bonus import Bonus
from levelfleet.algorithms.parts.rnd.spec import RNDSpec
from levelfleet.policies.networks.encoders import make_encoder, orthogonal
from levelfleet.policies.networks.moments import Moments
from levelfleet.spec.networks import resolve_network

_OUTPUTS, _MAX_INPUT, _FRAMES_FOR_WHITENING = 128, 5.0, 256


class RND(Bonus[RNDSpec]):
    """Both networks see whitened frames, and not the policy's features, which would drift."""

    label = "rnd"

    def build(self) -> None:
        super().build()
        network = self.engine.network
        shape, spaces = network.input_shape, network.spaces
        is_convolutional = spaces.has_images and network.spec.pool == 1
        kind = {"name": "nature"} if is_convolutional else {"name": "mlp", "activation": "relu"}
        encoder = resolve_network(kind | {"hidden": _OUTPUTS})
        self.predictor, self.target = (
            nn.Sequential(
                make_encoder(encoder, shape, spaces), orthogonal(nn.Linear(_OUTPUTS, _OUTPUTS))
            )
            for _ in range(2)
        )
        self.target.requires_grad_(False)
        self.whiten = Moments(shape)

    def errors(self, stacks: Tensor) -> Tensor:
        inputs = self.whiten(self.engine.network.scaled(stacks), _MAX_INPUT)
        gaps = self.predictor(inputs).float() - self.target(inputs).float()
        return gaps.square().mean(dim=1, keepdim=True)

    def measure(self, features: Tensor) -> Tensor:
        engine, reached = self.engine, self.batch.observations[:, 1:]
        some = reached.ravel()[:: -(-reached.size // _FRAMES_FOR_WHITENING)]
        self.whiten.observe(engine.network.scaled(engine.tensor(self.batch.stacks_of(some))))
        return engine.evaluate(reached.ravel(), encode=self.errors).view(reached.shape)

    def reshape(self, advantages: Tensor) -> Tensor:
        return advantages + self.weight * self.advantages

    def terms(self, rng: np.random.Generator) -> list[Term]:
        steps = self.draw_steps(rng)

        def loss(indices: Tensor, errors: Tensor) -> tuple[Tensor, Metrics]:
            share = errors.sum() / len(steps)
            return share, {"rnd_loss": share}

        reached = self.batch.observations[:, 1:].ravel()[steps]
        terms = self.value_term(steps), Term(reached, loss, encode=self.errors, drops_out=False)
        return [term.times(self.weight) for term in terms]
