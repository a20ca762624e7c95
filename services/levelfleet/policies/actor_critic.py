"""The policy of a network whose head gives a distribution over actions."""

from typing import Any

import numpy as np
from torch import Tensor

from levelfleet.core.formats.tensors import Arrays
from levelfleet.policies.devices import autocast
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.distributions import Gaussian
from levelfleet.policies.policy import Decision, Exploration, Policy
from levelfleet.spec.networks import Heads, resolve_network


class ActorCriticPolicy(Policy):
    """A row of noise is the skill if it has several, a draw for each action, and epsilon."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__(metadata)
        spec, heads = resolve_network(metadata["network"]), Heads(**metadata["heads"])
        self.network = ActorCritic(spec, self.spaces, self.frame_stack, heads=heads)
        self.memory_size, self.skills = spec.memory_size, heads.skills or 1
        self.episode_noise = int(heads.skills > 0)
        self._takes_epsilon = bool(metadata["options"].get("epsilon"))
        self._bfloat16 = False

    def encode(self, observation: Tensor) -> Tensor:
        with autocast(observation.device, self._bfloat16):
            features = self.network.encode(observation, None if self.is_recorded else "policy")
        return features.float()

    def choose(self, features: Tensor, memory: Tensor, first: Tensor, noise: Tensor) -> Decision:
        network, columns = self.network, {}
        if self.memory_size:
            memory = memory * ~first[:, None]
        if self.memory_size or self.episode_noise:
            features, memory = network.step(features, memory, noise[:, 0])
        if self.episode_noise:
            columns["skills"] = noise[:, 0].int()
        logits, values = network.heads(features)
        outputs = logits
        if self._takes_epsilon and self.is_recorded:
            assert not isinstance(network.distribution, Gaussian)
            outputs = network.distribution.mixed(logits, noise[:, -1:])
        actions = network.distribution.sample(outputs, noise[:, self.episode_noise : -1])
        if self.is_recorded:
            log_probs = network.distribution.log_prob(outputs, actions)
            columns |= {"log_probs": log_probs, "values": values}
        return Decision(actions, memory, logits, columns)

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], exploration: Exploration
    ) -> np.ndarray:
        begin, count = self.episode_noise, self.spaces.actions
        noise = np.zeros((*shape, begin + count + 1), np.float32)
        if begin:
            skill = exploration.skill
            noise[..., 0] = rng.integers(self.skills, size=shape) if skill is None else skill
        if not (exploration.greedy or self.network.head_spec.is_greedy):
            noise[..., begin:-1] = self.network.distribution.draw_noise(rng, (*shape, count))
        noise[..., -1] = exploration.epsilon
        return noise

    def use_bfloat16(self) -> None:
        self._bfloat16 = True
        if not self.network.spec.is_built_in:
            return  # running statistics, for one, must keep their digits
        # The first layer may scale its weights, which must come before they are rounded.
        for encoder in filter(None, (self.network.encoder, self.network.value_encoder)):
            encoder[1:].bfloat16()

    def prepare_export(self) -> None:
        self.network.takes_patches = False  # other runtimes have kernels of their own

    def weights(self) -> Arrays:
        return self.network.weights()

    def load_weights(self, weights: Arrays) -> None:
        self.network.load_weights(weights)
