"""The `network` section."""

# Properties override class variables here, which mypy takes for writeable.
# mypy: disable-error-code="override"

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, TypeAdapter, model_serializer

from levelfleet.code.names import is_code_name, split
from levelfleet.core.spaces import Spaces
from levelfleet.spec import registry
from levelfleet.spec.code import (
    Options,
    check_options,
    facts,
    parameters_of,
    probed,
    read_options,
    unless_empty,
)
from levelfleet.spec.values import (
    FieldProblem,
    Real,
    Section,
    Whole,
    blame,
    check,
    choose_built_in,
    one_of,
)

Units = Annotated[Whole, Field(ge=1, le=4096)]


class Heads(NamedTuple):
    """What an agent asks of a network, beyond a policy and a value."""

    skills: int = 0
    macros: int = 0
    longest_macro: int = 0
    is_greedy: bool = False
    """It always takes the action that its outputs rank first."""


class Habits(NamedTuple):
    """What an encoder does in train mode, beyond working on each observation alone."""

    draws: tuple[str, ...] = ()
    """The names of the functions by which it draws random numbers."""
    has_batch_norm: bool = False
    is_indivisible: bool = False
    """It mixes samples or keeps state in some other way, so one thread must make a whole pass."""

    @property
    def needs_whole_minibatch(self) -> bool:
        return self.has_batch_norm or self.is_indivisible

    @property
    def is_plain(self) -> bool:
        return not (self.draws or self.needs_whole_minibatch)


class Findings(NamedTuple):
    """What trying a user's network has shown."""

    width: int
    weights: int
    sample_bytes: int
    """What it keeps of one sample for the backward pass."""
    has_images: bool
    is_lazy: bool
    takes_channels_last: bool
    takes_bfloat16: bool
    habits: Habits


class NetworkSpec(Section):
    """The options of any network: an encoder, to which heads and a core are added."""

    implementation: ClassVar[str]
    """`module:function`, from this spec and an input's shape to a module with `hidden` outputs."""
    needs_images: ClassVar[bool] = False
    takes_grids: ClassVar[bool] = False
    """Whether small grids reach it as images do."""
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
    envs without images that have continuous actions, structured observations or bounds over 255.
    For a network of your own, it is on only for the first and the last, and not with grids."""
    pool: Annotated[Whole, Field(ge=1, le=8)] = 1
    """Averages squares of so many pixels a side. It is for `mlp` on images."""
    core: Annotated[str, one_of("lstm", "gru")] | None = None
    """Memory within an episode, as wide as `hidden`. Minibatches are then whole rollouts."""
    critic: Annotated[str, one_of("shared", "separate")] = "shared"
    """Whether the value has its own encoder and core, as it does for continuous actions."""

    @property
    def is_built_in(self) -> bool:
        """Our layers are the same in train mode and in eval mode, and keep no state."""
        return getattr(self, "implementation", "").startswith("levelfleet.")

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


class LayeredSpec(NetworkSpec):
    """The options of a network that is a plain run of layers."""

    layer_norm: bool = unless_empty(False)
    """Normalises the channels after each convolution outside a residual block, and after each
    dense layer. It is on for `pqn`."""


class NatureSpec(LayeredSpec):
    """Three convolutions and a dense layer (Mnih et al., 2015)."""

    implementation = "levelfleet.policies.networks.encoders:nature"
    default_micro_batch = 256
    needs_images = True

    hidden: Units = 512


class ImpalaNetworkSpec(LayeredSpec):
    """Fifteen convolutions in residual blocks (Espeholt et al., 2018)."""

    implementation = "levelfleet.policies.networks.encoders:impala"
    default_micro_batch = 64
    needs_images = True

    hidden: Units = 256
    width: Annotated[Whole, Field(ge=1, le=16)] = 1
    """Multiplies the channels, which are 16, 32 and 32."""


class ImpoolaSpec(ImpalaNetworkSpec):
    """`impala`, with each final channel averaged over the picture (Trumpp et al., 2025). On
    Procgen, it gives `ppo` a `gamma` of 0.99 and a `learning_rate` of 7e-4 / `width`."""

    implementation = "levelfleet.policies.networks.encoders:impoola"


class HadamaxSpec(NetworkSpec):
    """Three max-pooled products of two convolutions, for `pqn` on a GPU (Kooi et al., 2025)."""

    implementation = "levelfleet.policies.networks.encoders:hadamax"
    default_micro_batch = 16
    needs_images = True

    hidden: Units = 512


class EgocentricSpec(NetworkSpec):
    """A light residual network for pictures with the agent at their centre. It reads the middle of
    its last map, and each channel's maximum and mean. It is the default of `expert_iteration`."""

    implementation = "levelfleet.policies.networks.encoders:egocentric"
    default_micro_batch = 64
    needs_images = True

    hidden: Units = 256
    channels: Annotated[Whole, Field(ge=2, le=512)] = 64
    """Those of its residual blocks. The first convolution has half as many."""
    blocks: Annotated[Whole, Field(ge=1, le=32)] = 2
    """How many residual blocks it has, of two convolutions each."""


class GridSpec(LayeredSpec):
    """Two convolutions and a dense layer, for small grids such as MiniGrid's and MinAtar's."""

    implementation = "levelfleet.policies.networks.encoders:grid"
    default_precision = "float32"
    takes_grids = True

    hidden: Units = 128
    channels: Annotated[Whole, Field(ge=1, le=512)] = 16
    """Those of the first convolution. The second has twice as many."""


class MLPSpec(LayeredSpec):
    """Dense layers."""

    implementation = "levelfleet.policies.networks.encoders:mlp"
    default_precision = "float32"  # a small network gains nothing by bfloat16

    hidden: Units = 64
    layers: Annotated[Whole, Field(ge=1, le=8)] = 2
    """How many layers of `hidden` units it has."""
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"
    """What follows each layer."""


class OwnNetworkSpec(NetworkSpec):
    """A user's module, named as `module:name`. Its options are written beside ours."""

    takes_grids = True

    hidden: Units = 1
    """The width of a dense layer that is added, or else that of the module's own features."""
    adds_dense: bool = False
    """Whether `hidden` was given to us."""
    options: Options = Field({}, validate_default=True)
    """The module's keyword arguments."""
    probed: str = unless_empty("")
    """What trying it has shown."""

    @property
    def findings(self) -> Findings:
        return _read(self.probed).findings

    @property
    def default_micro_batch(self) -> int:
        return 64 if self.findings.has_images else 128

    @property
    def default_precision(self) -> str:
        return "auto" if self.findings.has_images and self.findings.takes_bfloat16 else "float32"

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        left_out = {*_read(self.probed).taken, *(() if self.adds_dense else ("hidden",))}
        ours = {key: getattr(self, key) for key in NetworkSpec.model_fields if key not in left_out}
        return ours | self.options | {"probed": self.probed}


class _Probed(NamedTuple):
    name: str
    taken: tuple[str, ...]
    """Those of our options that the module has parameters for, and so takes for itself."""
    findings: Findings


@lru_cache(maxsize=64)
def _read(text: str) -> _Probed:
    try:
        return TypeAdapter(_Probed).validate_python(facts(text))
    except ValueError:
        raise FieldProblem("network.probed", "is not what Levelfleet wrote; leave it out") from None


def network_section(name: str) -> type[NetworkSpec]:
    return registry.section("networks", name, NetworkSpec)


def resolve_network(
    written: Any,
    default: Mapping[str, Any] = {"name": "impala"},
    preset: Mapping[str, Any] = {},
    shown: tuple[Spaces, int] | None = None,
) -> NetworkSpec:
    """`default` has a network's name and options for it, and `preset` has options for any.

    A user's network is tried on what it is `shown`: an env's spaces, and the frames in a stack.
    Without that, it must have been tried before.
    """
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    if is_code_name(name := written.get("name", default["name"])):
        return _resolve_own(written, preset, shown)
    with blame("network.name"):
        name = choose_built_in(name, registry.names("networks", name), "network")
        section = network_section(name)
    own = default if name == default["name"] else {}
    return check(section, {**preset, **own, **written, "name": name}, "network")


def _resolve_own(
    written: Mapping[str, Any], preset: Mapping[str, Any], shown: tuple[Spaces, int] | None
) -> OwnNetworkSpec:
    given = dict(written)
    stored = str(given.pop("probed", None) or "")
    with blame("network.name"):
        name = ":".join(split(given.pop("name")))
        if stored and _read(stored).name == name:
            taken = _read(stored).taken
        else:
            taken = tuple(key for key in parameters_of(name, 1) if key in NetworkSpec.model_fields)
    keys = NetworkSpec.model_fields.keys() - {*taken}
    with blame("network"):
        options = read_options({key: value for key, value in given.items() if key not in keys})
    ours = {k: v for k, v in {**preset, **given}.items() if k in keys and v is not None}
    ours |= {"name": name, "options": options, "adds_dense": "hidden" in ours}
    spec = check(OwnNetworkSpec, ours, "network")
    with blame("network"):
        text = _probe(spec, stored, taken, *shown) if shown else stored
        hidden = spec.hidden if spec.adds_dense else _read(text).findings.width
    return spec.model_copy(update={"probed": text, "hidden": hidden})


def _probe(
    spec: OwnNetworkSpec, stored: str, taken: tuple[str, ...], spaces: Spaces, stack: int
) -> str:
    def probe() -> _Probed:
        check_options(spec.name, spec.options, 1)
        examine = registry.implementation("levelfleet.policies.networks.probing:examine")
        return _Probed(spec.name, taken, examine(spec, spaces, stack))

    if spec.pool > 1 and (spaces.fields or not spaces.grids[0]):
        raise FieldProblem("network.pool", "the observation is not an image; leave it out")
    inputs = [part.path for part in spaces.parts], spaces.own_shapes(stack, spec.pool)
    return probed(stored, [spec.name, spec.options, inputs], probe)
