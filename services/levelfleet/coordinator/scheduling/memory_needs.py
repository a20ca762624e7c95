"""The least host memory in which a job can train, and the refusal of one that has less.

The factors lie a little under measured peaks, so that no job is refused which would have fitted.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from levelfleet.coordinator.scheduling.footprints import frame_bytes, gb, network_size
from levelfleet.coordinator.scheduling.machines import Node
from levelfleet.coordinator.scheduling.shared_machines import by_machine
from levelfleet.core.errors import SpecError
from levelfleet.core.memory_limits import MemoryLimits
from levelfleet.spec.base import JobSpec
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame_job

_PROCESS_BYTES = 250e6
# Float32 copies: the gradient, Adam's moments, snapshots of all those, and files on their way.
_COPIES_IN_LEARNER, _COPIES_IN_ACTOR = 10, 5
_BYTES_BESIDE_A_FRAME = 64
_BEST_COMPRESSION = 20


class Need(NamedTuple):
    field: str
    what: str
    learner: float
    actors: float
    is_shared: bool = False
    """On one host, the learner reads the actors' copy."""

    @property
    def on_one_host(self) -> float:
        return self.actors if self.is_shared else self.learner + self.actors


def needs_of(spec: TrainingSpec) -> Iterator[Need]:
    agent, env = spec.algorithm, spec.env
    yield Need("env", "its processes", _PROCESS_BYTES, _PROCESS_BYTES)
    weights = network_size(spec, has_bfloat16=False).weights
    copies = 4 * weights * _COPIES_IN_LEARNER, 4 * weights * _COPIES_IN_ACTOR
    yield Need("network", f"about {weights / 1e6:,.1f}M weights", *copies)
    if tables := agent.policy_bytes(spec):  # each side has the policy's, and a copy on its way
        yield Need("algorithm", "the policy's tables", 2 * tables, 2 * tables)
    if "train" not in agent.stages:
        return
    yield Need("algorithm.envs", f"{agent.envs:,} envs", 0, agent.envs * env.slot_bytes)
    step = frame_bytes(env) * agent.sends_frames + _BYTES_BESIDE_A_FRAME
    what = f"{agent.envs:,} rollouts of {agent.rollout:,} steps"
    played = agent.envs * agent.rollout * step
    yield Need("algorithm.rollout", what, agent.steps_per_update * step, played, is_shared=True)
    if kept := agent.kept_steps(env.frame_stack):
        each = kept.frame_share * frame_bytes(env) / (_BEST_COMPRESSION if env.has_images else 1)
        frames = min(kept.steps, spec.budget) * (each + _BYTES_BESIDE_A_FRAME)
        what = f"keeping {kept.steps:,} steps"
        yield Need(f"algorithm.{kept.option}", what, kept.reserved_bytes + frames, 0)


def describe_need(spec: JobSpec) -> str | None:
    """Of a pipeline's largest job. Jobs that do not train take little."""
    jobs = (spec, *spec.children.values())
    every = ([(n.on_one_host, n) for n in needs_of(j)] for j in jobs if isinstance(j, TrainingSpec))
    largest = max(every, key=_total, default=None)
    return _in_words(largest, "of memory") if largest else None


def check_fits_here(spec: JobSpec, limits: MemoryLimits) -> None:
    here = Node("", "this machine", ("actor", "learner"), 1, 0, limits.total, limits)
    check_fits(spec, [here])


def check_fits(spec: JobSpec, nodes: Sequence[Node]) -> None:
    """A role that has no node yet is not judged."""
    for key, child in spec.children.items():
        with blame_job(key):
            check_fits(child, nodes)
    if not isinstance(spec, TrainingSpec):
        return
    needs = list(needs_of(spec))
    learners, actors = ([n for n in nodes if role in n.roles] for role in ("learner", "actor"))
    if len(by_machine(nodes)) == 1 and learners and actors:
        shares = [(need.on_one_host, need) for need in needs]
        whose = nodes[0].host if len(nodes) == 1 else "the cluster's machine"
        _refuse(shares, _memory_of(nodes), "of memory", f"{whose} has")
    if learners:
        shares = [(need.learner, need) for need in needs]
        most = max(min(node.limits) for node in learners)
        _refuse(shares, most, "for its learner", "no process there may have more than")
    if actors:
        shares = [(need.actors, need) for need in needs]
        _refuse(shares, _memory_of(actors), "for its actors", "their nodes have")


def _memory_of(nodes: Sequence[Node]) -> float:
    return sum(
        min(sum(node.limits.total for node in near), near[0].machine.total)
        for near in by_machine(nodes)
    )


_Shares = list[tuple[float, Need]]


def _refuse(shares: _Shares, room: float, purpose: str, whose: str) -> None:
    if _total(shares) > room:
        field = max(shares)[1].field
        raise SpecError(f"{field}: {_in_words(shares, purpose)}, but {whose} {gb(room)}")


def _total(shares: _Shares) -> float:
    return sum(size for size, _ in shares)


def _in_words(shares: _Shares, purpose: str) -> str:
    size, need = max(shares)
    return f"the job needs at least {gb(_total(shares))} {purpose} ({gb(size)} for {need.what})"
