import json
import time
from operator import attrgetter

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from levelfleet import SpecError, load_spec
from levelfleet.envs.procgen.games import PROCGEN_GAMES, PROCGEN_MODES
from levelfleet.spec.job import amend
from levelfleet.spec.reading import read_bytes, read_overrides
from levelfleet.spec.schedules import Schedule
from tests.helpers import seeded

MAZE = {"env": {"id": "procgen/maze"}}


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "spec.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(path)

    return load


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("stepz=1", "did you mean 'steps'"),
        ("env.levles=0-9", "did you mean 'levels'"),
        ("algorithm.lr=1", "did you mean 'learning_rate'"),
        ("env.id=procgen/coinrum", "did you mean 'coinrun'"),
        ("env.id=coinrun", "did you mean 'procgen/coinrun'"),
        ("env.id=atari/pongg", "did you mean 'pong'"),
        ("env.id=atari/warlords", "unknown game"),
        ("env.id=gym/os:CartPol-v1", "did you mean"),
        ("algorithm.name=ppoo", "did you mean 'ppo'"),
        ("network.name=natur", "did you mean 'nature'"),
        ("kind=expert", "did you mean 'experts'"),
        ("env.mode=extreme", "choose from easy, hard, memory, exploration"),
        ("env.levels=200", "{start: 0, count: 200}"),
        ("env.levels=200", "[200]"),
        ("env.levels=0", "write all"),
        ("steps=500.000", "500 or 500_000"),
        ("env.levels=[-1]", "start at 0"),
        ("env.levels={start: -5, count: 9}", "start at 0"),
        ("env.levels={start: 2147483640, count: 8}", "the last is 2147483646"),
        ("env.levels={count: 0}", "write all"),
        ("env.id=gym/Ant-v5", "cannot be made"),
        ("algorithm.name=search", "needs kind: experts"),
        ("network.pool=2", "use mlp"),
        ("env.levels=[1.5]", "a list such as"),
        ("env.levels=[]", "no levels"),
        ("env.levels=9-3", "write 3-9"),
        ("env.levels=0-1,000", "1_000"),
        ("algorithm.learning_rate=.nan", "finite"),
        ("algorithm.learning_rate=-1", "negative"),
        ("algorithm.gamma=NaN", "finite"),
        ("algorithm.gamma=1.5", "less than or equal to 1"),
        ("algorithm.clip_range=1e39", "too large"),
        ("algorithm.minibatches=9000", "lower it"),
        ("steps=inf", "25M"),
        ("steps=0", "greater than or equal to 1"),
        ("steps=1.5", "whole"),
        ("steps=true", "25M"),
        ("checkpoint_every=0", "greater than 0"),
        ("resources.shard_size=7", "must divide 64"),
        ("resources.device=gpu", "cuda"),
        ("name=a\nb", "one line"),
    ],
)
def test_a_refusal_names_the_field_and_a_way_out(override, hint):
    with pytest.raises(SpecError) as refusal:
        load_spec(MAZE, [override])
    assert str(refusal.value).startswith(override.partition("=")[0] + ": ")
    assert hint in str(refusal.value)


def test_only_modes_that_a_game_has_get_through():
    counts = dict.fromkeys(PROCGEN_MODES, 0)
    for mode in PROCGEN_MODES:
        for game in PROCGEN_GAMES:
            try:
                load_spec({"env": {"id": f"procgen/{game}", "mode": mode}})
                counts[mode] += 1
            except SpecError as error:
                assert str(error).startswith("env.mode")
    assert counts == {"easy": 16, "hard": 16, "extreme": 4, "memory": 6, "exploration": 8}
    with pytest.raises(SpecError, match=r"env\.levels: exploration"):
        load_spec(MAZE, ["env.mode=exploration", "env.levels=0-9"])


@pytest.mark.parametrize("field", ["mode", "difficulty"])
def test_an_atari_variant_that_the_rom_lacks_is_refused(field):
    with pytest.raises(SpecError, match=rf"env\.{field}: .*choose from 0, "):
        load_spec({"env": {"id": "atari/breakout", field: 99}})


def test_ales_own_gymnasium_ids_do_not_depend_on_what_was_imported():
    import ale_py  # noqa: F401

    with pytest.raises(SpecError, match=r"env\.id"):
        load_spec({"env": "gym/Pong-v0"})


@pytest.mark.parametrize("steps", ["25M", "25m", "25_000_000", "2.5e7", "2.5E+7", "25,000,000"])
def test_numbers_can_be_spelled_in_ordinary_ways(load, steps):
    spec = load(f"env: procgen/maze\nsteps: {steps}\nalgorithm: {{learning_rate: 3e-4}}\nseed: 010")
    assert (spec.steps, spec.algorithm.learning_rate.at(0), spec.seed) == (25_000_000, 3e-4, 10)


@pytest.mark.parametrize(
    ("written", "seconds"), [(0.5, 0.5), ("30s", 30), ("5m", 300), ("1 h", 3600)]
)
def test_the_checkpoint_interval_is_a_time(written, seconds):
    assert load_spec(MAZE | {"checkpoint_every": written}).checkpoint_every == seconds


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_boms_crlf_and_letter_case_change_nothing(load, encoding, dump):
    shouted = {"Name": "é", "ENV": {"id": "Procgen/MAZE", "mode": "Hard"}, "algorithm": "APPO"}
    text = "\ufeff" + dump(shouted, indent=2).replace("\n", "\r\n")
    assert load(text.encode(encoding)) == load_spec(
        MAZE, ["name=é", "env.mode=hard", "algorithm=appo"]
    )


@pytest.mark.parametrize(
    ("written", "implied"),
    [
        ("procgen-coinrun-v0", {"id": "procgen/coinrun", "mode": "hard", "levels": "all"}),
        ("procgen/coinrun", {"mode": "easy", "levels": "0-199"}),
        ("PongNoFrameskip-v4", {"id": "atari/pong", "sticky_actions": 0, "noop_max": 30}),
        ("ALE/Pong-v5", {"id": "atari/pong", "sticky_actions": 0.25, "full_action_space": False}),
        ("atari/MsPacman", {"id": "atari/ms_pacman", "levels": "all", "frame_stack": 4}),
        ("GYM/cartpole-v1", {"id": "gym/CartPole-v1"}),
    ],
)
def test_an_id_brings_the_settings_it_implies(written, implied):
    assert load_spec({"env": written}).to_dict()["env"].items() >= implied.items()


def test_levels_may_come_as_whole_floats(load):
    assert list(load("env: {id: procgen/maze, levels: [7.0, 3.0]}").env.levels) == [3, 7]
    assert list(load_spec(MAZE, {"env.levels": np.array([7.0, 3.0])}).env.levels) == [3, 7]


@pytest.mark.parametrize("text", ["no", "Off", "007", "1.10", "a\xa0b", "ppo #2", "a: b", "a // b"])
@pytest.mark.parametrize("field", ["name", "method", "wandb.project"])
def test_text_that_is_set_stays_as_it_was_typed(field, text):
    assert attrgetter(field)(load_spec(MAZE, [f"{field}={text}"])) == text


@pytest.mark.parametrize("word", ["yes", "No", "ON", "off", "true", "False"])
def test_every_flag_takes_every_spelling(load, word):
    fields = ["wandb", "algorithm.rnd", "env.use_backgrounds"]
    settings = [f"{field}={word}" for field in fields]
    sent = json.loads(json.dumps(read_overrides(settings)))  # as `resume --set` sends them
    written = f"env: {{id: procgen/maze, use_backgrounds: {word}}}\nwandb: {word}\n"
    written += f"algorithm: {{rnd: {word}}}"
    for spec in (load(written), load_spec(MAZE, settings), load_spec(MAZE, sent)):
        assert {bool(value) for value in attrgetter(*fields)(spec)} == {yaml.safe_load(word)}


def test_equal_level_lists_give_equal_json():
    spellings = [[7, 3, 4], "3-4,7", np.array([3, 4, 7]), {3, 4, 7}, [range(3, 5), np.int64(7)]]
    specs = [load_spec(MAZE, {"env.levels": levels}) for levels in spellings]
    specs.append(load_spec(MAZE, {"env.levels": specs[0].env.levels}))
    assert len({spec.model_dump_json() for spec in specs}) == 1
    everything = load_spec(MAZE, ["env.levels=all"])
    assert load_spec(MAZE, {"env.levels": everything.env.levels}) == everything


@pytest.mark.parametrize("kind", ["train", "experts"])
@pytest.mark.parametrize("agent", ["ppo", "appo", "impala"])
@pytest.mark.parametrize("env", ["procgen/maze", "ALE/Pong-v5", "gym/CartPole-v1"])
def test_a_resolved_spec_resolves_to_itself(load, env, agent, kind):
    spec = load_spec({"kind": kind, "env": {"id": env, "levels": [7]}, "algorithm": agent})
    assert load_spec(spec) == load(spec.model_dump_json()) == spec
    assert load(yaml.safe_dump(spec.to_dict())) == spec


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
LONG_ALIAS = f"env: {{id: procgen/maze, levels: [&a '{'1,' * 200_000}'{', *a' * 50_000}]}}"
BAD_FILES = {
    "duplicate key": ("env: {id: procgen/maze, ID: procgen/heist}", r"env\.id: duplicate"),
    "duplicate in json": ('{"env": "procgen/maze", "seed": 1, "seed": 2}', "seed: duplicate"),
    "nan in json": ('{"env": "procgen/maze", "steps": NaN}', "steps: .*finite"),
    "lone surrogate": ('{"env": "procgen/maze", "\\ud800": 1}', "not text"),
    "empty": ("", "mapping"),
    "no env": ("steps: 1", r"env\.id"),
    "tabs": ("env:\n\tid: procgen/maze", "line 2.*tabs"),
    "no-break indent": ("env:\n\xa0\xa0id: procgen/maze", "line 2 .*no-break space"),
    "no-break after a colon": ("env:\xa0procgen/maze", "line 1 .*no-break space"),
    "no-break in a later line": ("seed: 1\nenv:\xa0procgen/maze", "line 2 .*no-break space"),
    "no-break in a list": ("milestones:\n-\u202f5", "line 2 .*narrow no-break space"),
    "no-break in json": ('{\n\xa0"env": "procgen/maze"}', "line 2 .*no-break space"),
    "fenced yaml": ("```yaml\nenv: procgen/maze\n```", "line 1 is a Markdown fence"),
    "fenced json": ('Try:\n```\n{"env": "procgen/maze"}\n```', "line 2 is a Markdown fence"),
    "comment before json": ('// mine\n{"env": "procgen/maze"}', "line 1 holds a comment"),
    "comment in json": ('{\n/* a */ "env": "procgen/maze"}', "line 2 holds a comment"),
    "comment after a flag": (
        '{"env": {"id": "gym/FrozenLake-v1", "options": {\n"is_slippery": false // dry\n}}}',
        "line 2 holds a comment",
    ),
    "latin-1": ("name: é".encode("latin-1"), "UTF-8"),
    "two documents": ("seed: 1\n---\nseed: 2", "several"),
    "python tag": ("env: !!python/name:os.getcwd", "tag"),
    "too large": ("#" * 2**21, "1 MiB"),
    "deep json": ("[" * 500_000, "nested"),
    "deep yaml": ("a: " + "[" * 500_000, "nest"),
    "alias bomb": (LAUGHS, "alias"),
    "alias bomb of text": (LONG_ALIAS, "alias"),
    "alias loop": ("env: &a [*a]", "alias"),
    "long level text": (f"env: {{id: procgen/maze, levels: '{'1,' * 500_000}'}}", "100,000"),
    "too many experts": ("kind: experts\nenv: atari/pong", r"env\.levels: .*100,000"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_at_once(load, kind):
    content, words = BAD_FILES[kind]
    began = time.process_time()
    with pytest.raises(SpecError, match=words):
        load(content)
    assert time.process_time() - began < 2


@pytest.mark.parametrize("path", ["missing.yaml", ".", "a\0b", "~no-such-user/spec.yaml"])
def test_an_unreadable_path_is_a_spec_error(path):
    with pytest.raises(SpecError, match="cannot read"):
        load_spec(path)


def test_python_objects_that_no_file_could_hold_are_refused():
    loop = []
    loop.append(loop)
    for value in (loop, 10**5000, range(10**5000), range(0, 10**12, 2), object(), {1: 2}, b"easy"):
        with pytest.raises(SpecError):
            load_spec({"env": {"id": "procgen/maze", "mode": value}})


FULL_SPECS = [
    load_spec({"env": env, "algorithm": agent}).to_dict()
    for env, agent in (("procgen/maze", "appo"), ("atari/pong", "impala"))
]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["start", "end", "count", "name", "id", "<<"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("full", FULL_SPECS, ids=["procgen", "atari"])
@seeded
@given(data=st.data(), value=JUNK)
def test_any_value_in_any_field_is_refused_or_resolves_for_good(full, data, value):
    inner = [f"{key}.{name}" for key in full if isinstance(full[key], dict) for name in full[key]]
    try:
        spec = load_spec(full, {data.draw(st.sampled_from([*full, *inner])): value})
    except SpecError:
        return
    assert load_spec(read_bytes(spec.model_dump_json().encode())).to_dict() == spec.to_dict()


TOKENS = [*"[]{},:-?|>'\"#%!\\\n\t \0é", "&a ", "*a", ": ", "<<: ", "---\n", "env", "!!map ", "1"]


@seeded
@given(st.binary(max_size=30) | st.lists(st.sampled_from(TOKENS)).map("".join).map(str.encode))
def test_any_bytes_are_refused_or_read_as_plain_data(content):
    try:
        data = read_bytes(content)
    except SpecError:
        return
    json.dumps(data)


def test_schedules_move_from_start_to_end_and_stay_there():
    linear, cosine = (Schedule(start=4, end=2, over=0.5, shape=s) for s in ("linear", "cosine"))
    points = (0, 0.125, 0.25, 0.5, 1)
    assert [linear.at(point) for point in points] == [4, 3.5, 3, 2, 2]
    assert [cosine.at(point) for point in points] == pytest.approx([4, 3 + 0.5**0.5, 3, 2, 2])


def test_a_short_budget_is_one_update_with_a_warning():
    spec = load_spec(MAZE | {"steps": 10})
    assert spec.budget == 64 * 256 and spec.warnings()[0].startswith("steps")


def test_a_begun_job_can_change_its_budget_but_not_its_env():
    spec = load_spec(MAZE)
    assert amend(spec, ["steps=50M"]).steps == 50_000_000
    with pytest.raises(SpecError, match=r"env\.levels: cannot change"):
        amend(spec, ["env.levels=0-9"])
