"""Which jobs a comparison takes."""

import json
import shutil

import pytest

from levelfleet import BadInput, open_job
from levelfleet.client.comparing import compare_jobs


def test_a_job_that_has_scores_is_compared_even_without_the_plug_in_of_its_kind(finished, tmp_path):
    folder = shutil.copytree(finished.train.folder, tmp_path / finished.train.id)
    spec = json.loads((folder / "spec.json").read_text())
    played = {key: value for key, value in spec["evaluation"].items() if key != "suites"}
    (folder / "spec.json").write_text(json.dumps(played | {"kind": "gone", "env": spec["env"]}))
    (method,) = compare_jobs([("mine", open_job(folder))], None, "calibrated").methods
    assert method.method == "mine"


def test_a_job_whose_kind_has_no_scores_is_refused(finished):
    with pytest.raises(BadInput, match="has no scores; name a job that evaluates"):
        compare_jobs([(None, open_job(finished.replays.folder))], None, "calibrated")
