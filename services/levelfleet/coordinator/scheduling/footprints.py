"""How large a job's network and frames are, and what a worker with a GPU will need."""

import math
from typing import NamedTuple

from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.networks import GridSpec, OwnNetworkSpec
from levelfleet.spec.training import TrainingSpec

CONTEXT_BYTES = 600e6
"""What a process holds on a GPU outside torch's allocator: its context, and loaded kernels."""
CUDA_PROCESS_BYTES = 1200e6
"""Host memory of a process that has loaded CUDA's libraries."""
_ASSET_BYTES = 350e6
_LARGEST_PASS = 4096
# The weights, their gradient, Adam's two moments, and a copy.
_BYTES_PER_TRAINED_WEIGHT = 5 * 4
_USUAL_COMPRESSION = 4


class Footprint(NamedTuple):
    """Bytes."""

    gpu: float = 0.0
    host: float = 0.0


def actor_footprint(spec: TrainingSpec, has_bfloat16: bool) -> Footprint:
    """Of one that plays every shard."""
    agent, size = spec.algorithm, network_size(spec, has_bfloat16)
    frames = agent.envs * agent.rollout * frame_bytes(spec.env) * agent.sends_frames
    held = 8 * size.weights + agent.policy_bytes(spec) + agent.envs * size.sample_bytes
    return Footprint(CONTEXT_BYTES + held, CUDA_PROCESS_BYTES + _ASSET_BYTES + 2 * frames)


def learner_footprint(spec: TrainingSpec, has_bfloat16: bool) -> Footprint:
    agent, size = spec.algorithm, network_size(spec, has_bfloat16)
    frames = agent.steps_per_update * frame_bytes(spec.env) * agent.sends_frames
    samples = min(agent.minibatch_size, max(_LARGEST_PASS, spec.resources.micro_batch))
    if needs_whole_minibatch(spec):
        samples = agent.minibatch_size
    passes = (1 + len(agent.parts)) * samples * size.sample_bytes * agent.sends_frames
    passes += 2 * agent.minibatch_size * size.sample_bytes * bool(agent.own_parts)
    trained = size.weights * _BYTES_PER_TRAINED_WEIGHT + 2 * agent.policy_bytes(spec)
    kept = agent.kept_steps(spec.env.frame_stack)
    kept_frames = kept.steps * kept.frame_share if kept else 0
    experience = kept_frames * frame_bytes(spec.env) / _USUAL_COMPRESSION
    return Footprint(
        CONTEXT_BYTES + 2 * frames + trained + passes,
        CUDA_PROCESS_BYTES + frames + trained + experience,
    )


FOOTPRINTS = {"actor": actor_footprint, "learner": learner_footprint}


class NetworkSize(NamedTuple):
    weights: float
    sample_bytes: float
    """What one sample holds at the peak of a backward pass."""


def network_size(spec: TrainingSpec, has_bfloat16: bool) -> NetworkSize:
    """A plug-in's network is taken for the default one."""
    network, (values, pixels) = spec.network, _frame_size(spec.env)
    is_half = has_bfloat16 if spec.precision == "auto" else spec.precision == "bfloat16"
    number, hidden = 2 if is_half else 4, network.hidden
    inputs, pixels = values * spec.env.frame_stack // network.pool**2, pixels // network.pool**2
    if isinstance(network, OwnNetworkSpec):
        found = network.findings
        weights = found.weights + network.adds_dense * found.width * hidden
        weights += hidden * (spec.env.spaces.actions + 1)  # the heads, as features may be many
        kept = found.sample_bytes * number * 3 // 8  # and half as much for gradients in flight
    elif isinstance(network, GridSpec):
        maps = network.channels * sum(g.height * g.width for g in spec.env.spaces.grids if g)
        weights, kept = 2 * maps * hidden + 18 * network.channels**2, 6 * maps * number
    elif network.name == "mlp" or not (pixels and hidden):
        layers = getattr(network, "layers", 2)
        weights, kept = (inputs + layers * hidden) * hidden, 2 * layers * hidden * number
    elif network.name == "nature":
        weights, kept = 80_000 + (math.isqrt(pixels) - 28) ** 2 * hidden, 8 * pixels * number
    else:
        width = getattr(network, "width", 1)
        weights = 100_000 * width**2 + pixels * width * hidden // 2
        # For each pixel: 58 activations, 32 gradients in flight, and 6.5 indices of maxima.
        kept = pixels * width * (90 * number + 52)
    if network.core:
        weights, kept = weights + 8 * hidden**2, kept + 16 * hidden * number
    copies = 2 if network.critic == "separate" else 1
    return NetworkSize(copies * weights, inputs * (5 + number) + copies * kept)


def needs_whole_minibatch(spec: TrainingSpec) -> bool:
    network = spec.network
    return isinstance(network, OwnNetworkSpec) and network.findings.habits.needs_whole_minibatch


def _frame_size(env: EnvSpec) -> tuple[int, int]:
    """Its values, and the pixels of its images."""
    pixels = sum(picture.height * picture.width for picture in env.spaces.pictures if picture)
    return math.prod(env.spaces.frame_shape), pixels


def frame_bytes(env: EnvSpec) -> int:
    is_bytes = env.spaces.frame_dtype == "uint8"
    return math.prod(env.spaces.packed_shape) * (1 if is_bytes else 4)


def gb(count: float) -> str:
    return f"{max(count, 0) / 1e9:,.1f} GB"
