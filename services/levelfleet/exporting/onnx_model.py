"""A policy as an ONNX model, with its preprocessing inside."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from levelfleet.core.errors import BadInput
from levelfleet.core.masks import MASK_KEY
from levelfleet.core.spaces import Field
from levelfleet.exporting.standalone import Standalone
from levelfleet.policies.file import policy_from_bytes

_OPSET = 18
_EXAMPLE_BATCH = 2
_MOST_BYTES = 2e9  # a protobuf message ends at 2 GiB


class _Graph(nn.Module):
    """It takes each field of an observation, and a mask and a state if it needs them."""

    def __init__(self, step: Standalone) -> None:
        super().__init__()
        self.policy, self._step, self._fields = step.policy, step, step.spaces.fields

    def examples(self) -> dict[str, Tensor]:
        spaces, inputs = self._step.spaces, {}
        dtypes = spaces.dtypes if spaces.is_fitted else map(_widest_dtype, spaces.parts)
        for part, dtype in zip(spaces.parts, dtypes, strict=True):
            shape = part.shape if self._fields else self._step.input_shape
            inputs[".".join(["obs", *map(str, part.path)])] = shape, getattr(torch, dtype)
        if spaces.mask:
            inputs[MASK_KEY] = (spaces.actions,), torch.bool
        if size := self._step.state_size:
            inputs["state"] = (size,), torch.float32
        return {k: torch.zeros(_EXAMPLE_BATCH, *shape, dtype=t) for k, (shape, t) in inputs.items()}

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        frames, has_state = inputs[0], self._step.state_size > 0
        if self._fields:
            frames = torch.cat(list(map(_flat, self._fields, inputs)), dim=1)
        state = inputs[-1] if has_state else torch.zeros(frames.shape[0], 0)
        masks = inputs[-1 - has_state] if self._step.spaces.mask else None
        actions, state, logits, _ = self._step(frames, state, masks)
        found = {"action": actions, "logits": logits, "next_state": state if has_state else None}
        return {name: tensor for name, tensor in found.items() if tensor is not None}


def onnx_model(policy_file: bytes, skill: int = 0) -> bytes:
    if (size := len(policy_file)) > _MOST_BYTES:
        raise BadInput(
            f"the policy takes {size / 1e9:.1f} GB, and one ONNX file holds at most 2; "
            "play it with load_policy"
        )
    policy = policy_from_bytes(policy_file)
    graph = _Graph(Standalone(policy, skill)).eval()
    inputs, batch = graph.examples(), {0: torch.export.Dim("batch")}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), _symbolic_len(policy):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(graph(*inputs.values())),
            dynamic_shapes=((batch,) * len(inputs),),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise BadInput(
            "its network turns the batch's size into a Python number, as by int() or a loop over "
            "rows, so it cannot be exported; use x.shape[0] as it is"
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold this machine's paths
    model.metadata_props.add(key="levelfleet", value=json.dumps(policy.metadata))
    return model.SerializeToString()


@contextmanager
def _symbolic_len(policy: nn.Module) -> Iterator[None]:
    """In users' layers, Python's `len(x)` would fix the batch at the example's size."""
    kinds = {type(layer) for layer in policy.modules()}
    modules = {kind.__module__: getattr(kind.forward, "__globals__", {}) for kind in kinds}
    scopes = [s for n, s in modules.items() if not (n.startswith("torch.") or "len" in s)]
    for scope in scopes:
        scope["len"] = lambda value: (
            value.shape[0] if isinstance(value, Tensor) else value.__len__()
        )
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


def _widest_dtype(field: Field) -> str:
    return "int64" if field.classes else "uint8" if field.is_bytes else "float32"


def _flat(field: Field, values: Tensor) -> Tensor:
    if field.classes:
        values = values[..., None].long() - field.first_class == torch.arange(field.classes)
    return values.float().reshape(-1, field.size)
