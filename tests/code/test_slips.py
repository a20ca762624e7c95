"""What a researcher may write in place of `module:name`, and the hint that it gets."""

import pytest

from levelfleet import SpecError, catalogue, load_spec
from tests.ideas import SOURCE, write_idea

POLE = "CartPole-v1"
ENV = "\nfrom gymnasium.envs.classic_control import CartPoleEnv as Pole\n"


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"network": "idea.Net"}, "network.name: a colon .* 'idea:Net'"),
        ({"network": "idea.py.Net"}, "'idea:Net'"),
        ({"network": "Net"}, "network.name: its module .* 'idea:Net'"),
        ({"network": "Net", "code": None}, "choose from .* or name your own as module:name"),
        ({"network": "idea.py"}, "or name your own as module:name"),
        ({"network": "natur"}, r"did you mean 'nature'\?$"),
        ({"network": {"idea:Net": {"width": 3}}}, 'write name: "idea:Net", with its options'),
        ({"algorithm": "my.agents.Mine"}, "algorithm.name: .* 'my.agents:Mine'"),
        ({"algorithm": {"idea:stamp": 0.1}}, "a loss goes under losses"),
        ({"algorithm": {"losses": {"idea.stamp": 0.1}}}, "algorithm.losses: .* 'idea:stamp'"),
        ({"algorithm": {"bonuses": "stamp"}}, "algorithm.bonuses: .* 'idea:stamp'"),
        ({"algorithm": {"losses": [{"name": "idea:stamp"}]}}, '{"idea:name": {weight: 0.1'),
        ({"algorithm": {"losses": {"idea:stamp": None}}}, "give it a weight, or false"),
        ({"losses": "idea:stamp"}, "losses: .* goes under algorithm"),
        ({"wrappers": "idea:Short"}, "wrappers: .* goes under env"),
        ({"env": "idea.Pole"}, "env.id: .* 'idea:Pole'"),
        ({"env": "gym/idea.Pole"}, "env.id: .* 'idea:Pole'"),
        ({"env": "gym/Pole"}, "env.id: .* 'idea:Pole'"),
        ({"env": "CartPole"}, "did you mean 'gym/CartPole-v1'"),
        ({"env": "starpilt"}, "did you mean 'procgen/starpilot'"),
        ({"env": "Warehouse"}, "name your own env as module:name"),
        ({"env": {"id": "idea:Pole", "gravity": 1}}, "go under options"),
        ({"env": {"id": POLE, "wrappers": ["Short"]}}, "wrappers.0: .* 'idea:Short'"),
        (
            {"env": {"id": POLE, "wrappers": [{"gymnasium.wrappers.ClipReward": {}}]}},
            "'gymnasium.wrappers:ClipReward'",
        ),
    ],
)
def test_a_slip_gets_a_hint(tmp_path, fields, hint):
    spec = {"code": "idea.py", "env": POLE} | fields
    with pytest.raises(SpecError, match=hint):
        load_spec(write_idea(tmp_path, spec=spec, source=SOURCE + ENV))


def test_a_comparison_has_no_code():
    kinds = {entry.name for entry in catalogue()["jobs"] if "code" in entry.options}
    assert "compare" not in kinds and {"train", "pipeline"} <= kinds
    with pytest.raises(SpecError, match="code: unknown key"):
        load_spec({"kind": "compare", "evaluations": "j0123456789", "code": "idea.py"})
