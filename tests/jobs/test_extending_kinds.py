"""A job kind that another package adds."""

from pathlib import Path

import pytest

from benchmarks.common import plug_ins
from levelfleet import SpecError, load_policy, load_spec, open_job, run_serial, spec_schema
from levelfleet.spec import registry
from tests.commands import succeeds
from tests.plugin.toy_kind import ENTRY_POINTS

TRAIN = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
CENSUS = {"kind": "census", "of": "$train"}


@pytest.fixture(autouse=True)
def _forget_plug_ins():
    yield
    registry.entry_points.cache_clear()


def test_it_waits_for_its_source_in_a_matrix_and_outlives_its_plug_in(tmp_path):
    jobs = {"train": TRAIN, "census": CENSUS | {"prefixes": ["", "nothing"]}}
    with plug_ins(ENTRY_POINTS):
        assert "census" in str(spec_schema())
        pipeline = run_serial({"matrix": {"network.hidden": [4, 8]}, "jobs": jobs}, tmp_path)
    registry.entry_points.cache_clear()
    trained, counted = pipeline.jobs[:2], pipeline.jobs[2:]
    for train, census in zip(trained, counted, strict=True):
        weights = sum(array.size for array in load_policy(train.policy).weights().values())
        counts = [int(Path(census.folder, f"count-{n}.txt").read_text()) for n in (0, 1)]
        assert counts == [weights, 0] and (census.state, census.tasks_done) == ("succeeded", 2)
    assert open_job(census.id, tmp_path).status().to_dict()["kind"] == "census"
    succeeds("delete", pipeline.id, "--home", tmp_path)


def test_its_options_and_its_sources_are_checked():
    random = {"kind": "evaluate", "env": "procgen/maze", "policy": "random"}
    with plug_ins(ENTRY_POINTS):
        with pytest.raises(SpecError, match="prefixs: unknown key; did you mean 'prefixes'"):
            load_spec(CENSUS | {"prefixs": []})
        with pytest.raises(SpecError, match=r"census\.of: job \$train is of kind evaluate"):
            load_spec({"jobs": {"train": random, "census": CENSUS}})


@pytest.mark.parametrize(("prefixes", "state"), [(["trouble", ""], "failed"), ([], "succeeded")])
def test_it_ends_with_no_task_and_with_one_that_cannot_start(tmp_path, prefixes, state):
    with plug_ins(ENTRY_POINTS):
        jobs = {"train": TRAIN, "census": CENSUS | {"prefixes": prefixes}}
        census = run_serial({"jobs": jobs}, tmp_path).jobs[1]
    assert (census.state, census.tasks_done) == (state, len(prefixes))
    assert census.error == ("RuntimeError: it cannot be prepared" if prefixes else None)
