"""What a CUDA graph forbids and what it freezes, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class CaptureError(RuntimeError):
    """A step does something that a graph could not repeat."""


class Rules(TorchDispatchMode):
    """Refuses each operation that has no place in a graph."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and to import the compiler takes seconds

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _NoHostReads(), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fault := _fault(op, args, kwargs):
            raise CaptureError(f"{op} {fault}")
        result = op(*args, **kwargs)
        used = _tensors((args, kwargs, result))
        if any(each.device.type != self._device.type and each.numel() > 1 for each in used):
            raise CaptureError(f"{op} uses a tensor that is not on the device")
        return result


class Recorder(Rules):
    """Takes down operations with their buffers and numbers, to run them again as they were."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._tape: list[tuple[Any, Any, Any, bool, dict[int, Tensor]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Aliases keep to the memory and the shape, whatever becomes of the tensors themselves.
        frozen = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        given = {each.untyped_storage().data_ptr() for each in _tensors(frozen)}
        made = {
            place: each.detach()
            for place, each in enumerate(_tensors(result))
            if each.untyped_storage().data_ptr() not in given
        }
        if made or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self._tape.append((op, frozen[0], frozen[1], torch.is_grad_enabled(), made))
        return result

    def launch(self) -> None:
        with torch.autocast(self._device.type, enabled=False):
            for op, args, kwargs, grad_mode, made in self._tape:
                with torch.set_grad_enabled(grad_mode):  # oneDNN's LSTM goes by it
                    results = _tensors(op(*args, **kwargs))
                for place, buffer in made.items():
                    buffer.copy_(results[place])


class _NoHostReads(TorchFunctionMode):
    """On a CPU, these never reach the dispatcher."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HOST_READS:
            raise CaptureError(f"Tensor.{function.__name__} reads a value back")
        return function(*args, **(kwargs or {}))


def _fault(op: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if op.overloadpacket in _INDEXING:
        is_masked = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
        return "takes a mask, so its shape depends on the data" if is_masked else None
    if torch.Tag.data_dependent_output in op.tags or op.overloadpacket is _aten.is_nonzero:
        return "reads a value back"
    if torch.Tag.dynamic_output_shape in op.tags:
        return "has a shape that depends on the data"
    if op.overloadpacket is _aten.lift_fresh and (args[0].ndim or not args[0].is_cpu):
        return "makes a tensor from the host's data"
    if torch.Tag.nondeterministic_seeded in op.tags:
        # Recurrent layers and attention bear this tag even where their dropout is off.
        names = (argument.name for argument in op._schema.arguments)
        values = {each.name: each.default_value for each in op._schema.arguments}
        values |= dict(zip(names, args, strict=False)) | kwargs
        rate = values.get("dropout", values.get("dropout_p", 1))
        if rate and values.get("train", values.get("training")) is not False:
            return "draws random numbers, which must be an input"
    return None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
