"""Optimisers that a graph can hold: their rate may be a tensor, and they read nothing back."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def adam(parameters: Iterable[nn.Parameter], eps: float = 1e-5) -> Optimizer:
    """Its rate is set at each step."""
    return torch.optim.Adam(parameters, eps=eps, fused=True)


class RMSprop(Optimizer):
    """As torch's, which takes a tensor for its rate only on a GPU."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], alpha: float, eps: float, centered: bool = False
    ) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._alpha, self._eps = alpha, eps
        self.moments = ("square_avg", "grad_avg") if centered else ("square_avg",)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        start_moments(self)
        (group,) = self.param_groups
        parameters, alpha = group["params"], self._alpha
        gradients = [each.grad for each in parameters]
        squares = [self.state[each]["square_avg"] for each in parameters]
        torch._foreach_mul_(squares, alpha)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - alpha)
        if "grad_avg" in self.moments:
            means = [self.state[each]["grad_avg"] for each in parameters]
            torch._foreach_lerp_(means, gradients, 1 - alpha)
            squares = list(torch._foreach_addcmul(squares, means, means, -1))
        deviations = torch._foreach_sqrt(squares)
        torch._foreach_add_(deviations, self._eps)
        steps = torch._foreach_div(gradients, deviations)
        torch._foreach_mul_(steps, group["lr"])
        torch._foreach_sub_(parameters, steps)


class RAdam(Optimizer):
    """Liu et al., 2020. As torch's, which a graph can hold only on a GPU."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        # The flag has `load_state_dict` put the count of steps on the parameters' device.
        super().__init__(parameters, {"lr": 0.0, "capturable": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        start_moments(self)
        (group,) = self.param_groups
        parameters, (beta1, beta2) = group["params"], (0.9, 0.999)
        gradients = [each.grad for each in parameters]
        counts, means, squares = (
            [self.state[each][name] for each in parameters]
            for name in ("step", "exp_avg", "exp_avg_sq")
        )
        torch._foreach_add_(counts, 1)
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        count, limit = counts[0].double(), 2 / (1 - beta2) - 1
        filled = 1 - beta2**count
        rho = limit - 2 * count * (1 - filled) / filled
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        # Until the variance can be trusted, it is plain momentum.
        adaptive = (rectifier * filled).sqrt().where(rho > 5, 0).float()
        factors = torch._foreach_sqrt(squares)
        torch._foreach_add_(factors, 1e-8)
        torch._foreach_reciprocal_(factors)
        torch._foreach_mul_(factors, adaptive)
        torch._foreach_add_(factors, [(rho <= 5).float()] * len(factors))
        torch._foreach_mul_(factors, (group["lr"] / (1 - beta1**count)).float())
        torch._foreach_addcmul_(parameters, means, factors, -1)


def is_capturable(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    is_fused = kind is torch.optim.Adam and bool(optimizer.defaults["fused"])
    return is_fused or kind in (RMSprop, RAdam)


def start_moments(optimizer: Optimizer) -> None:
    """Makes the state that a first step would, so that a graph finds it in place."""
    for parameter in optimizer.param_groups[0]["params"]:
        if not (state := optimizer.state[parameter]):
            if isinstance(optimizer, RMSprop):
                names = optimizer.moments
            else:
                names, state["step"] = ("exp_avg", "exp_avg_sq"), parameter.new_zeros(())
            state |= {name: torch.zeros_like(parameter) for name in names}


def clip_and_step(optimizer: Optimizer, max_norm: float, rate: float | Tensor) -> Tensor:
    """It returns the gradient's norm before clipping."""
    (group,) = optimizer.param_groups
    norm = nn.utils.clip_grad_norm_(group["params"], max_norm)
    group["lr"] = rate
    if group.get("fused") and norm.is_cuda:
        # Fused Adam is the same either way, but torch objects wherever the flag is not the truth.
        group["capturable"] = torch.cuda.is_current_stream_capturing()
    optimizer.step()
    return norm
