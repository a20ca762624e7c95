"""The `network` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, model_serializer

from levelfleet.spec import registry
from levelfleet.spec.values import Real, Section, Whole, blame, check, choose, one_of

Units = Annotated[Whole, Field(ge=1, le=4096)]


class Heads(NamedTuple):
    """What an agent asks of a network, beyond a policy and a value."""

    skills: int = 0
    macros: int = 0
    longest_macro: int = 0
    is_greedy: bool = False
    """It always takes the action that its outputs rank first."""


class NetworkSpec(Section):
    """The options of any network: an encoder, to which heads and a core are added."""

    implementation: ClassVar[str]
    """`module:function`, from this spec and an input's shape to a module with `hidden` outputs."""
    needs_images: ClassVar[bool] = False
    default_micro_batch: ClassVar[int] = 128
    default_precision: ClassVar[str] = "auto"

    name: str
    """Which encoder this is; `levelfleet list networks` shows them all."""
    hidden: Units
    """How many features the encoder gives to the heads of the policy and the value."""
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    """The share of those features that is dropped, in updates only."""
    center: bool = False
    """Subtracts the first batch's mean observation, scales up what is left, and clips it to ±10.
    It is on for experts, as the frames of one level differ little."""
    normalize: bool = False
    """Standardises each input by its running mean and variance, and clips it to ±10. It is on for
    envs without images that have continuous actions, structured observations or bounds over 255."""
    pool: Annotated[Whole, Field(ge=1, le=8)] = 1
    """Averages squares of so many pixels a side. It is for `mlp` on images."""
    core: Annotated[str, one_of("lstm", "gru")] | None = None
    """Memory within an episode, as wide as `hidden`. Minibatches are then whole rollouts."""
    critic: Annotated[str, one_of("shared", "separate")] = "shared"
    """Whether the value has its own encoder and core, as it does for continuous actions."""

    @property
    def memory_size(self) -> int:
        vectors = {None: 0, "gru": 1, "lstm": 2}[self.core]
        return self.hidden * vectors * (1 + (self.critic == "separate"))


class NoNetwork(NetworkSpec):
    """That of an agent which has none. A spec shows it as null."""

    name: str = "none"
    hidden: int = 0

    @model_serializer
    def _as_null(self) -> None:
        return None


class NatureSpec(NetworkSpec):
    """Three convolutions and a dense layer (Mnih et al., 2015)."""

    implementation = "levelfleet.policies.networks.encoders:nature"
    default_micro_batch = 256
    needs_images = True

    hidden: Units = 512


class ImpalaNetworkSpec(NetworkSpec):
    """Fifteen convolutions in residual blocks (Espeholt et al., 2018)."""

    implementation = "levelfleet.policies.networks.encoders:impala"
    default_micro_batch = 64
    needs_images = True

    hidden: Units = 256
    width: Annotated[Whole, Field(ge=1, le=16)] = 1
    """Multiplies the channels, which are 16, 32 and 32."""


class MLPSpec(NetworkSpec):
    """Dense layers."""

    implementation = "levelfleet.policies.networks.encoders:mlp"
    default_precision = "float32"  # a small network gains nothing by bfloat16

    hidden: Units = 64
    layers: Annotated[Whole, Field(ge=1, le=8)] = 2
    """How many layers of `hidden` units it has."""
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"
    """What follows each layer."""


def network_section(name: str) -> type[NetworkSpec]:
    return registry.section("networks", name, NetworkSpec)


def resolve_network(
    written: Any, default: Mapping[str, Any] = {"name": "impala"}, preset: Mapping[str, Any] = {}
) -> NetworkSpec:
    """`default` has a network's name and options for it, and `preset` has options for any."""
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("network.name"):
        name = written.get("name", default["name"])
        section = network_section(name := choose(name, registry.names("networks", name), "network"))
    own = default if name == default["name"] else {}
    return check(section, {**preset, **own, **written, "name": name}, "network")
