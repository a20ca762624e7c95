import json

from tests.cluster.helpers import write_spec
from tests.commands import attempt, succeeds

SPEC = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}


def test_a_run_with_a_known_id_file_starts_no_other_job(tmp_path):
    home, spec = tmp_path / "home", write_spec(tmp_path, SPEC)
    command = ("run", spec, "--serial", "--home", home, "--id-file", home / "job.id", "--json")
    first = json.loads(succeeds(*command, "--set", "seed=1"))
    assert (home / "job.id").read_text() == f"{first['id']}\n"
    write_spec(tmp_path, SPEC | {"steps": "broken"})
    assert "going on with the job in" in attempt(*command, "--set", "seed=2").err
    assert [job["id"] for job in json.loads(succeeds("jobs", "--home", home, "--json"))] == [
        first["id"]
    ]
