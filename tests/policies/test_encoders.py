import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from levelfleet import load_spec
from levelfleet.core.spaces import Spaces
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.spec.networks import resolve_network

FRAMES = torch.randint(256, (20, 1, 64, 64, 3), generator=torch.Generator().manual_seed(0)).byte()
PIXELS = FRAMES[:, 0].permute(0, 3, 1, 2) / 255


def make(**options):
    return ActorCritic(resolve_network(options), Spaces((64, 64, 3), "uint8", 15), 1)


def normed(maps):
    centred = maps - maps.mean(dim=1, keepdim=True)
    return centred / (centred.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()


def weighted(network):
    return [m for m in network.encoder.modules() if isinstance(m, nn.Conv2d | nn.Linear)]


@pytest.mark.parametrize("name", ["impala", "impoola"])
def test_layers_start_as_tensorflows_do(name):
    for layer in weighted(make(name=name)):
        outputs, inputs = layer.weight.shape[:2]
        variance = 2 / ((inputs + outputs) * layer.weight[0, 0].numel())
        assert layer.weight.std().item() == pytest.approx(math.sqrt(variance), rel=0.1)
        assert not layer.bias.any()


def test_impoola_averages_each_of_impalas_channels():
    impala, impoola = make(name="impala"), make(name="impoola")
    impala.encoder[:12].load_state_dict(impoola.encoder[:12].state_dict())
    maps = impala.encoder[:12](PIXELS).relu()
    assert maps.shape == (20, 32, 8, 8)
    expected = weighted(impoola)[-1](maps.sum(dim=(2, 3)) / 64).relu()
    torch.testing.assert_close(impoola.encode(FRAMES), expected, atol=1e-4, rtol=1e-4)


def test_impoola_brings_its_papers_preset_and_what_is_written_stands():
    def options(network, **algorithm):
        spec = load_spec({"env": "procgen/maze", "network": network, "algorithm": algorithm})
        return spec.algorithm.gamma, spec.algorithm.learning_rate.at(0)

    assert options("impala") == (0.999, 5e-4)
    assert options("impoola") == (0.99, 7e-4)
    assert options("impoola", name="drac") == (0.99, 7e-4)
    assert options({"name": "impoola", "width": 4}, gamma=0.9) == (0.9, 1.75e-4)


def test_impoolas_preset_keeps_envs_shared_evenly_between_games():
    spec = load_spec({"env": "procgen/heist+maze+miner", "network": "impoola"})
    assert (spec.algorithm.envs, spec.algorithm.gamma) == (60, 0.99)


def test_layer_norm_follows_each_layer_even_where_frames_repeat():
    network, maps = make(name="nature", layer_norm=True), PIXELS[:1]
    *convolutions, dense = weighted(network)
    for layer in convolutions:
        maps = normed(layer(maps)).relu()
    expected = normed(dense(maps.movedim(1, -1).flatten(1))).relu().expand(64, -1)
    still = FRAMES[:1].repeat(64, 1, 1, 1, 1)
    torch.testing.assert_close(network.encode(still), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_hadamax_equals_a_plain_one():
    network, maps = make(name="hadamax"), PIXELS[:2]
    layers = iter(weighted(network))
    for pooling in ((4, 4, 0), (2, 2, 0), (3, 1, 1)):
        first, second = (
            F.gelu(normed(F.conv2d(maps, each.weight, each.bias, padding="same")))
            for each in (next(layers), next(layers))
        )
        maps = F.max_pool2d(first * second, *pooling)
    assert maps.shape == (2, 64, 8, 8)
    expected = F.gelu(normed(next(layers)(maps.movedim(1, -1).flatten(1))))
    torch.testing.assert_close(network.encode(FRAMES[:2]), expected, atol=1e-4, rtol=1e-4)


def test_egocentric_equals_a_plain_one():
    network = make(name="egocentric", blocks=1)
    patches, down, first, second, dense = weighted(network)
    maps = down(patches(4 * PIXELS - 2).relu())
    maps = (maps + second(first(maps.relu()).relu())).relu()
    assert maps.shape == (20, 64, 8, 8)
    pooled = (pool(maps, 8).flatten(1) for pool in (F.max_pool2d, F.avg_pool2d))
    expected = dense(torch.cat([maps[:, :, 3:5, 3:5].flatten(1), *pooled], dim=1)).relu()
    torch.testing.assert_close(network.encode(FRAMES), expected, atol=1e-4, rtol=1e-4)
