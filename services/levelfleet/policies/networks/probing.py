"""Learns what an encoder that is not ours does, by trying copies of it on made-up inputs."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.core.spaces import Spaces
from levelfleet.policies.devices import autocast
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.networks.encoders import materialise
from levelfleet.policies.networks.own import OwnEncoder, Unpacker
from levelfleet.policies.networks.seeding import OwnStream, all_seeded, seeded
from levelfleet.spec.networks import Findings, Habits, OwnNetworkSpec

# Few layers have a size that it divides, so it tells what is drawn for each sample.
_ROWS = 11
_UNSEEN = "unseen"


@torch.enable_grad()
def examine(spec: OwnNetworkSpec, spaces: Spaces, stack: int) -> Findings:
    """Raises a `CodeError` for a network that could not work."""
    with all_seeded(0):
        unpacker, make = Unpacker(spec, spaces, stack), load(spec.name)
        encoder, twin = (
            nn.Sequential(unpacker, OwnEncoder(spec, unpacker, make)) for _ in range(2)
        )
        shape, made = unpacker.input_shape, _made_weights(encoder)
        for each in (encoder, twin):
            materialise(each, shape)
        inputs = _inputs(shape)
        _check(spec.name, encoder.eval(), twin.eval(), inputs)
        plain = _output(encoder, inputs)

        def works() -> bool:
            try:
                _backward(encoder.train()(inputs.clone()))
                encoder.load_state_dict(twin.state_dict())
                _output(encoder.eval(), inputs)
            except RuntimeError:
                return False
            return True

        habits = find_habits(twin, shape)  # first, so that an error of its own is seen as that
        twin.load_state_dict(encoder.state_dict())
        kept = bytes_kept(lambda count: encoder.train()(inputs[:count].clone()))
        unpacker.is_channels_last = True
        unpacker.is_channels_last = works() and _agree(plain, _output(encoder, inputs))
        with autocast(inputs.device, bfloat16=spaces.has_images):
            takes_bfloat16 = spaces.has_images and works()
    state = {each.data_ptr(): each.numel() for each in encoder.state_dict().values()}
    return Findings(
        width=plain.shape[1],
        weights=sum(state.values()),
        sample_bytes=kept,
        has_images=spaces.has_images,
        is_lazy=_made_weights(encoder) != made,
        takes_channels_last=unpacker.is_channels_last,
        takes_bfloat16=takes_bfloat16,
        habits=habits,
    )


def habits_of(network: ActorCritic) -> Habits:
    if isinstance(network.spec, OwnNetworkSpec):
        return network.spec.findings.habits
    if network.spec.is_built_in:
        return Habits()
    with all_seeded(0):
        return find_habits(network.new_encoder(), network.input_shape)


def find_habits(encoder: nn.Module, shape: tuple[int, ...]) -> Habits:
    """It leaves the encoder changed."""
    inputs, layers, calls = _inputs(shape), list(encoder.train().modules()), []
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in layers)
    # The engine can share torch's own BatchNorm between threads, so the question is what else.
    for layer in layers:
        if type(layer).forward is _BatchNorm.forward:
            layer.eval()
    state, elsewhere = _state(encoder), _other_generators()
    with _Draws() as draws:
        encoder(inputs.clone())
    names = draws.names | {"dropout" for each in layers if isinstance(each, _DropoutNd) and each.p}
    generator = torch.get_rng_state()
    with OwnStream(names, 0):
        features = encoder(inputs.clone())
    if not generator.equal(torch.get_rng_state()) or _other_generators() != elsewhere:
        names.add(_UNSEEN)
    eager = [each for each in layers if not isinstance(each, torch.jit.ScriptModule)]
    hooks = [each.register_forward_pre_hook(lambda *_: calls.append(1)) for each in eager]
    _backward(features)
    for hook in hooks:
        hook.remove()
    is_indivisible = (
        _UNSEEN in names
        or draws.are_shared
        or bool(calls and (names or has_batch_norm))  # it recomputes layers for the backward pass
        or _state(encoder) != state
        or _mixes_samples(encoder, inputs)
    )
    return Habits(tuple(sorted(names)), has_batch_norm, is_indivisible)


def bytes_kept(encode: Callable[[int], object]) -> int:
    """For each sample, by a pass over so many, for its gradient."""

    def kept_for(count: int) -> int:
        kept: dict[int, torch.UntypedStorage] = {}

        def note(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with seeded(0), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            encode(count)
        return sum(storage.nbytes() for storage in kept.values())

    return max((kept_for(8) - kept_for(4)) // 4, 1)


def _check(name: str, encoder: nn.Module, twin: nn.Module, inputs: Tensor) -> None:
    for key, value in encoder.state_dict(keep_vars=True).items():
        if is_lazy(value) or not isinstance(value, Tensor):
            problem = "is lazy, and `forward` never makes it" if is_lazy(value) else "is no tensor"
            raise CodeError(
                f"{name}: {key.removeprefix('1.module.')} {problem}, so it cannot be saved"
            )
    if _mixes_samples(encoder, inputs):
        raise CodeError(
            f"{name}: in eval mode, an observation's features depend on the rest of the batch; "
            "look for a wrong axis, or BatchNorm without running statistics"
        )
    _output(encoder, inputs[:1])
    twin.load_state_dict(encoder.state_dict())
    if not _agree(_output(encoder, inputs), _output(twin, inputs)):
        raise CodeError(
            f"{name}: two copies with equal weights give different features, so actors would "
            "differ from the learner; keep each layer in an nn.ModuleList or as an attribute, and "
            "each random tensor with register_buffer"
        )


class _Draws(TorchFunctionMode):
    """Notes the functions that move torch's generator."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.are_shared = False
        """Whether one draw holds for the whole batch."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        before, result = torch.get_rng_state(), function(*args, **(kwargs or {}))
        if not before.equal(torch.get_rng_state()):
            self.names.add(function.__name__)
            self.are_shared |= isinstance(result, Tensor) and result.numel() % _ROWS > 0
        return result


def _inputs(shape: tuple[int, ...]) -> Tensor:
    """Zeros and ones are valid pixels, codes and indices alike."""
    inputs = torch.randint(2, (_ROWS, *shape)).float()
    return inputs.contiguous(memory_format=torch.channels_last) if len(shape) == 3 else inputs


@torch.no_grad()
def _output(encoder: nn.Module, inputs: Tensor) -> Tensor:
    with all_seeded(0):
        return encoder(inputs.clone()).float()


def _backward(features: Tensor) -> None:
    if features.requires_grad:
        features.sum().backward()


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    slack = 1e-4 * float(ours.nan_to_num().abs().max())
    return torch.allclose(ours, theirs, atol=slack, equal_nan=True)


def _mixes_samples(encoder: nn.Module, inputs: Tensor) -> bool:
    others = inputs.clone()
    others[1:] = 1 - inputs[0]
    alike = inputs.clone()
    alike[1:] = inputs[0]
    first = _output(encoder, inputs)[0]
    return not all(_agree(first, _output(encoder, each)[0]) for each in (others, alike))


def _made_weights(encoder: nn.Module) -> set[str]:
    return {key for key, value in encoder.state_dict(keep_vars=True).items() if not is_lazy(value)}


def _other_generators() -> object:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2]


class _Same:
    """Equal for one object that has not been changed. Holding it keeps its id from being reused."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._content: object = len(value) if isinstance(value, list) else None
        if isinstance(value, Tensor):  # running statistics move without a new version
            self._content = value._version, repr(value.detach().sum().item())

    def __eq__(self, other: Any) -> bool:
        return self._value is other._value and self._content == other._content


def _state(encoder: nn.Module) -> list[_Same]:
    """All that a pass could leave behind for the next."""
    values = [value for layer in encoder.modules() for value in vars(layer).values()]
    return [_Same(each) for each in (*values, *encoder.buffers(), *encoder.parameters())]
