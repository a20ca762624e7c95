import gymnasium
from torch import nn


class Shaping(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward - 0.01  # dawdling costs something


class Net(nn.Sequential):
    def __init__(self, shape, channels=32):
        super().__init__(
            nn.Conv2d(shape[0], channels, 8, stride=4), nn.BatchNorm2d(channels), nn.ReLU(),
            nn.Conv2d(channels, channels, 4, stride=2), nn.BatchNorm2d(channels), nn.ReLU(),
            nn.Flatten(), nn.LazyLinear(256), nn.ReLU(),
        )  # fmt: skip


def smoothness(features, next_features):
    return (features - next_features).square().mean()
