"""Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020).

This is PPO's update against the stored acting probabilities. Those may be a few updates old, so
the ratio is first confined to a safe range, and then clipped evenly in log space.
"""

import math

from torch import Tensor

from levelfleet.algorithms.appo.spec import APPOSpec
from levelfleet.algorithms.losses import Scalar
from levelfleet.algorithms.ppo.agent import PPO

_MAX_LOG_RATIO = math.log(20)


class APPO(PPO[APPOSpec]):
    is_capturable = True

    def ratios_and_bounds(self, log_ratios: Tensor, clip: Scalar) -> tuple[Tensor, Scalar, Scalar]:
        return log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp(), 1 / (1 + clip), 1 + clip
