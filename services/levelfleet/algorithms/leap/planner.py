"""The search for subgoals, and the choice among them, as pure functions of a table of distances."""

import torch
from torch import Tensor

IMPOSSIBLE = 1000.0
"""The cost of a leg that is too far to judge, or that leaves a terminal state."""
_SMOOTHING = 0.01


def unless_far(distances: Tensor, far: int) -> Tensor:
    """A mean never quite reaches the last bin, so half a step short of it counts."""
    return distances.masked_fill(distances > far - 0.5, IMPOSSIBLE)


def leg_costs(distances: Tensor, is_terminal: Tensor, cells: Tensor, far: int) -> Tensor:
    """[batch, from, to], for nodes that lie on these cells."""
    costs = unless_far(distances, far).masked_fill(is_terminal[..., None], IMPOSSIBLE)
    return costs.masked_fill(cells[..., None] == cells[:, None], 0)


def search(costs: Tensor, nodes: Tensor, uniforms: Tensor, elites: int) -> tuple[Tensor, Tensor]:
    """The cross-entropy method, for the plan whose longest leg is shortest.

    `costs` is [batch, n, n], with the start and the goal last. `nodes` is [batch, codes], and
    `uniforms` is [batch, rounds, candidates, subgoals, bits]. It returns the best plan's nodes,
    from its first subgoal to the goal, and the leg to each.
    """
    count, (candidates, subgoals, bits) = costs.shape[1], uniforms.shape[2:]
    powers = 2 ** torch.arange(bits, device=nodes.device)
    order = torch.arange(candidates, device=nodes.device)
    chances, paths, legs = torch.full_like(uniforms[:, 0, :1], 0.5), [], []
    for draws in uniforms.unbind(1):
        codes = draws < chances
        middle = nodes.gather(1, (codes * powers).sum(dim=3).flatten(1))
        middle = middle.unflatten(1, (candidates, subgoals))
        start = torch.full_like(middle[..., :1], count - 2)
        path = torch.cat([start, middle, start + 1], dim=2)
        leg = costs.flatten(1).gather(1, (path[..., :-1] * count + path[..., 1:]).flatten(1))
        paths.append(path[..., 1:])
        legs.append(leg.unflatten(1, (candidates, subgoals + 1)))
        # Many plans tie, and topk breaks ties in another way on each device and in ONNX.
        ours, theirs = (longest := legs[-1].amax(dim=2))[..., None], longest[:, None]
        ranks = ((theirs < ours) | ((theirs == ours) & (order < order[:, None]))).sum(dim=2)
        shares = (codes & (ranks < elites)[..., None, None]).sum(dim=1, keepdim=True) / elites
        chances = (1 - _SMOOTHING) * shares + _SMOOTHING / 2
    every_path, every_leg = torch.cat(paths, dim=1), torch.cat(legs, dim=1)
    best = every_leg.amax(dim=2).argmin(dim=1)[:, None, None].expand(-1, 1, subgoals + 1)
    return every_path.gather(1, best)[:, 0], every_leg.gather(1, best)[:, 0]


def remainders(legs: Tensor) -> Tensor:
    """What is left of a plan after each waypoint. If a leg is impossible, only the goal counts."""
    order = torch.arange(legs.shape[1], device=legs.device)
    rests = (legs[:, None] * (order > order[:, None])).sum(dim=2)
    is_void = legs.amax(dim=1, keepdim=True) >= IMPOSSIBLE
    return rests.masked_fill(is_void & (order < legs.shape[1] - 1), IMPOSSIBLE)


def next_waypoint(costs: Tensor, rests: Tensor) -> Tensor:
    """The one with the least cost from here plus the rest of the plan, or else the goal."""
    totals = costs + rests
    return totals.argmin(dim=1).masked_fill(totals.amin(dim=1) >= IMPOSSIBLE, rests.shape[1] - 1)
