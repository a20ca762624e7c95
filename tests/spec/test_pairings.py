"""What cannot work together is refused with the reason, and names stand for parts."""

import re

import gymnasium
import pytest

from levelfleet import SpecError, catalogue, load_spec
from levelfleet.spec import registry
from levelfleet.spec.reading import read_text
from tests.cluster.helpers import ROOT
from tests.helpers import NEED_THEIR_OWN_ENVS

MAZE, POLE, PENDULUM = "procgen/maze", "gym/CartPole-v1", "gym/Pendulum-v1"
LAVA = "gym/MiniGrid-LavaField-v0"
REFUSED = [
    (PENDULUM, "dqn", {}, "algorithm: dqn needs discrete actions"),
    (PENDULUM, {"epsilon": 0.1}, {}, "algorithm.epsilon: needs discrete actions"),
    (MAZE, {"epsilon": 2}, {}, "algorithm.epsilon: is a chance"),
    (POLE, "ppo_curl", {}, "algorithm.curl: augments images"),
    (POLE, "ppo", {"network": "nature"}, "network: nature needs images"),
    (MAZE, "dqn", {"network": {"core": "lstm"}}, "network.core: .* carry no memory"),
    (MAZE, "dqn", {"sampler": "plr"}, "sampler.name: .* by advantages"),
    (MAZE, {"name": "dqn", "rnd": True}, {}, "algorithm.rnd: dqn cannot take it"),
    (MAZE, {"name": "dqn", "macros": [[1, 15]]}, {}, "algorithm.macros.given: .* no action 15"),
    (MAZE, {"name": "dqn", "macros": []}, {}, "algorithm.macros.mined: must be 1 or more"),
    (MAZE, {"name": "daac", "drac": True}, {}, "algorithm.drac: daac cannot take it"),
    (MAZE, "ppo_diayn", {"kind": "experts"}, "algorithm: .* not for experts"),
    (POLE, "ppo", {"phases": [{"at": 9, "env": {"info": "x"}}]}, "phases.0.env.info: must be"),
    (MAZE, {"name": "dqn", "capacity": 10}, {}, "algorithm.capacity: must hold warm_up"),
    (MAZE, {"name": "trpo", "curl": {}}, {}, "algorithm.curl: .* trust region"),
    (
        MAZE,
        "ppg",
        {"network": {"critic": "shared"}},
        "network.critic: with ppg it must be separate",
    ),
    (MAZE, "drac", {"network": {"core": "gru"}}, "network.core: drac runs the policy on single"),
    (MAZE, {"name": "es", "envs": 3}, {}, "algorithm.envs: .* paired"),
    (MAZE, "es", {"resources": {"shard_size": 4}}, "resources.shard_size: es sets it"),
    (MAZE, "reptile", {"kind": "experts"}, "kind: with reptile it must be train"),
    (MAZE, {"name": "ppo_ctrl", "rollout": 8}, {}, "algorithm.clustering.window: must fit"),
    (MAZE, {"envs": 4}, {"network": {"core": "gru"}}, "algorithm.minibatches: with a core"),
    ({"id": LAVA, "options": {"density": 2}}, "ppo", {}, "env.options: .* density must be"),
    ({"id": POLE, "options": {"colour": 1}}, "ppo", {}, "env.options: .*colour"),
]


@pytest.mark.parametrize(("env", "algorithm", "fields", "message"), REFUSED)
def test_a_pairing_that_cannot_work_is_refused(env, algorithm, fields, message):
    with pytest.raises(SpecError, match=message):
        load_spec({"env": env, "algorithm": algorithm} | fields)


@pytest.mark.parametrize(
    "name",
    sorted(set(registry.BUILT_IN["agents"]) - {"bc", "ppo_pse", "search", *NEED_THEIR_OWN_ENVS}),
)
@pytest.mark.parametrize("env", [MAZE, "atari/pong"])
def test_every_preset_resolves_to_a_spec_that_resolves_to_itself(env, name):
    spec = load_spec({"env": env, "algorithm": name})
    assert load_spec(spec.to_dict()) == spec and not spec.warnings()


def test_a_name_stands_for_a_part_whose_options_can_be_changed_one_by_one():
    def part(**changes):
        return load_spec(
            {"env": MAZE, "algorithm": {"name": "ppo_ctrl"} | changes}
        ).algorithm.clustering

    assert part(clustering={"prototypes": 7}) == part().model_copy(update={"prototypes": 7})
    assert part().window == 10 and part(clustering=False) is None


def test_every_option_has_a_description():
    known = catalogue()
    entries = [entry for kind in ("agents", "parts", "networks") for entry in known[kind]]
    built_in = {name for group in registry.BUILT_IN.values() for name in group}
    for entry in (entry for entry in entries if entry.name in built_in):
        assert entry.summary and all(map(entry.descriptions.get, entry.options)), entry.name


def test_a_file_can_switch_parts_and_give_a_constructor_typed_options(tmp_path):
    gymnasium.register("Anything-v0", lambda **options: gymnasium.make("CartPole-v1").unwrapped)
    (path := tmp_path / "spec.yaml").write_text(
        "algorithm: {name: ppo_curl, curl: false, rnd: true}\n"
        "env: {id: gym/Anything-v0, options: {G: 1.0, n: [2, 5e-1, '3', 4x4], on: false, no: null}}"
    )
    spec = load_spec(path, ["env.options.m=-7"])
    expected = {"G": 1.0, "n": [2, 0.5, "3", "4x4"], "on": False, "no": None, "m": -7}
    assert repr(spec.env.options) == repr(expected) and spec.algorithm.rnd
    assert repr(load_spec(read_text(spec.model_dump_json())).env.options) == repr(expected)


def test_a_methods_name_lists_what_was_added_to_the_agent():
    spec = {"env": MAZE, "algorithm": {"name": "ppo_curl", "rnd": True}, "sampler": "plr"}
    assert load_spec(spec).method == "ppo_curl+rnd+plr"


def test_a_mission_that_varies_is_named_as_unseen():
    assert (
        "does not see mission" in load_spec({"env": "gym/MiniGrid-Fetch-5x5-N2-v0"}).warnings()[0]
    )
    assert not load_spec({"env": LAVA}).warnings()


def test_a_broken_plug_in_is_named_and_harms_nothing_else(monkeypatch):
    broken = {"mine": "no_such_module:Spec"}
    monkeypatch.setattr(registry, "entry_points", lambda kind: broken if kind == "agents" else {})
    with pytest.raises(SpecError, match=r"algorithm\.name: the plug-in no_such_module:Spec cannot"):
        load_spec({"env": MAZE, "algorithm": "mine"})
    agents = {entry.name: entry for entry in catalogue()["agents"]}
    assert agents["ppo"].options["rollout"] == 256 and "cannot be loaded" in agents["mine"].summary


@pytest.mark.parametrize(
    ("algorithm", "fixed", "free"),
    [
        ("ppo", {"envs", "diayn.skills", "bc.replays"}, {"epochs", "rnd.gamma"}),
        ("dqn", {"rollout", "batch_envs", "macros", "optimizer"}, {"capacity"}),
        ({"name": "search", "robustify": True}, {"name", "noise"}, {"target"}),
    ],
)
def test_an_agent_and_its_parts_say_what_a_resume_cannot_change(algorithm, fixed, free):
    spec = load_spec({"kind": "experts", "env": MAZE, "algorithm": algorithm})
    declared = {path.removeprefix("algorithm.") for path in spec.algorithm.fixed_options}
    assert fixed <= declared and not free & declared
    assert set(spec.algorithm.fixed_options) <= set(spec.fixed_fields)


def test_no_shared_file_names_an_agent_or_a_part():
    source, entries = ROOT / "services/levelfleet", registry.BUILT_IN
    entries = [*entries["agents"].items(), *entries["parts"].items()]
    homes = {ROOT.joinpath("services", *path.split(".")[:-1]) for _, path in entries}
    homes = homes - {source / "algorithms"} | {source / "jobs/experts"}
    # Those two are also the names of a stage and of a network.
    names = "|".join({name for name, _ in entries} - {"search", "impala"})
    classes = "|".join(path.partition(":")[2] for _, path in entries if path.endswith("Spec"))
    pattern = re.compile(rf"""["']({names})["']|\b({classes})\b|algorithm\.({names})\b""")
    found = {
        str(path.relative_to(source))
        for path in source.rglob("*.py")
        if not homes & set(path.parents) and pattern.search(path.read_text())
    }
    assert found == {
        "spec/registry.py",
        "algorithms/combinations.py",
        "client/benchmark.py",  # the job that it times by default
        "jobs/evaluate/adapting.py",  # `adapt` is PPO by definition
    }
