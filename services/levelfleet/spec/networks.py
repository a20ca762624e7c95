"""The `network` section."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from levelfleet.spec.values import Real, Section, Whole, blame, check, choose, one_of

Units = Annotated[Whole, Field(ge=1, le=4096)]


class NetworkSpec(Section):
    name: str
    hidden: Units
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    center: bool = False
    pool: Annotated[Whole, Field(ge=1, le=8)] = 1


class NatureSpec(NetworkSpec):
    hidden: Units = 512


class ImpalaNetworkSpec(NetworkSpec):
    hidden: Units = 256
    width: Annotated[Whole, Field(ge=1, le=16)] = 1


class MLPSpec(NetworkSpec):
    hidden: Units = 64
    layers: Annotated[Whole, Field(ge=1, le=8)] = 2
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"


NETWORKS: dict[str, type[NetworkSpec]] = {
    "nature": NatureSpec,
    "impala": ImpalaNetworkSpec,
    "mlp": MLPSpec,
}


def resolve_network(
    written: Any, default: str = "impala", presets: Mapping[str, Mapping[str, Any]] = {}
) -> NetworkSpec:
    """`presets` holds other defaults, by the network's name."""
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("network.name"):
        name = choose(written.get("name", default), NETWORKS, "network")
    return check(NETWORKS[name], {**presets.get(name, {}), **written, "name": name}, "network")
