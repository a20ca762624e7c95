import pytest

from tests.cluster.helpers import once, process_named, write_spec
from tests.jobs.test_tuning import IDEA, SEARCH


@pytest.mark.slow
def test_a_search_of_own_code_survives_a_cancel_and_a_killed_coordinator(client, tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    space = {"network.width": {"low": 2, "high": 9}}
    changes = {"network": "idea:Net", "search": space, "parallel": 3, "steps": 1024, "checks": 2}
    pipeline = client.submit(write_spec(tmp_path, {"jobs": {"search": SEARCH | changes}}))
    job = client.job(pipeline.status().jobs[0].id)
    once(job, lambda status: sum(each.state == "running" for each in status.jobs) > 1, pause=0.02)
    assert pipeline.cancel().state == "cancelled"
    assert all(trial.done for trial in job.status().jobs)
    pipeline.resume()
    once(job, lambda status: status.tasks_done)
    process_named(client.home, "cluster.coordinator").kill()
    pipeline.wait()
    status = job.status()
    ran = [trial for trial in status.trials if trial.state != "refused"]
    assert [trial.job for trial in ran] == [each.id for each in status.jobs] and len(ran) == 5
    assert {trial.state for trial in ran} <= {"complete", "pruned"}
    assert status.best_trial.steps == 1024
