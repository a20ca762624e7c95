import pytest

from levelfleet import load_spec, open_job, run_serial, write_report
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.web.charts import Chart, Series
from levelfleet.web.published import beside_published

CURVE = Series("training", [16_384, 600_000], [1.0, 4.0])


def added(*specs, title="Return"):
    (chart,) = beside_published([Chart(title, "steps", [CURVE])], list(map(load_spec, specs)))
    return chart.series[1:]


def test_a_default_job_gets_the_final_returns_and_the_band_so_far():
    train, held_out, early = added({"env": "procgen/starpilot"})
    assert (train.ys, held_out.ys) == ([30.03] * 2, [23.8] * 2)
    assert (early.xs, early.band) == ((250_000, 500_000), ((3.0, 4.4), (3.5, 5.0)))
    assert all(added({"env": f"procgen/{game}", "algorithm": "dqn"}) for game in PROCGEN_GAMES)


@pytest.mark.parametrize(
    "change",
    [
        {"mode": "hard", "levels": "0-199"},
        {"levels": "0-499"},
        {"levels": "all"},
        {"use_backgrounds": False},
        {"max_episode_steps": 100},
        {"id": ["procgen/maze", "procgen/heist"]},
    ],
)
def test_another_protocol_gets_none(change):
    other = {"env": {"id": "procgen/maze"} | change}
    assert added({"env": "procgen/maze"}, title="Return on procgen/maze")
    assert not added({"env": "procgen/maze"}, other, title="Return on procgen/maze")
    assert not added(other)


def test_a_report_names_their_source(tmp_path):
    spec = {"env": "procgen/bigfish", "network": {"name": "mlp", "pool": 8}, "steps": 512}
    job = run_serial(spec | {"algorithm": {"envs": 2, "rollout": 256}}, tmp_path)
    figure = write_report([open_job(job.id, tmp_path)], tmp_path / "report.svg").read_text()
    assert "published PPO after 25M, held out" in figure and "train-procgen" in figure
