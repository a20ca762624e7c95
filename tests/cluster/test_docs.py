"""Runs the manual's examples on the shared cluster, with smaller budgets.

Commands that would start servers, open a window or name other machines are only parsed.
"""

import json
import re
import shlex
import signal
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from levelfleet import Client, load_spec, spec_schema
from levelfleet.cli import app
from levelfleet.core.formats.changes import Change
from tests.cluster.helpers import ROOT
from tests.commands import succeeds

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ONLY_PARSED = {"up", "join", "play", "compare", "doctor", "benchmark", "--install-completion"}
SMALLER = {
    "train": {
        "steps": 64,
        "algorithm.envs": 2,
        "algorithm.rollout": 16,
        "resources.shard_size": 2,
        "network": {"name": "mlp", "hidden": 8},
        "env.max_episode_steps": 20,
    },
    "experts": {"env.levels": "0-3", "algorithm.refine_steps": 0},
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def newest_job(client, tmp_path, monkeypatch):
    prepare = Client.prepare

    def smaller(self, spec, overrides=None):
        resolved = prepare(self, spec, overrides)
        return load_spec(resolved, SMALLER.get(resolved.kind, {}))

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVELFLEET_HOME", str(client.home))
    monkeypatch.setattr(signal, "signal", lambda *given: None)
    monkeypatch.setattr(Client, "prepare", smaller)
    monkeypatch.setattr(Client, "local", lambda *given, **options: Client(home=client.home))
    return lambda: client.jobs()[-1].id


def run_command(line, newest_job):
    words = shlex.split(line.partition(" > ")[0], comments=True)
    words = [word for word in words if not re.fullmatch(r"[A-Z_]+=.*", word)]
    if words[:1] != ["levelfleet"]:
        return
    if words[1] not in ONLY_PARSED:
        succeeds(*(newest_job() if word == "ID" else word for word in words[1:]))
    elif not words[1].startswith("-"):
        typer.main.get_command(app).commands[words[1]].make_context("levelfleet", words[2:])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_examples_work(page, newest_job):
    names = {}
    for language, code in blocks(page):
        assert language in ("python", "yaml", "json", "sh")
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            spec = yaml.safe_load(code)
            spec = {"algorithm": spec} if "learning_rate" in spec else spec
            spec = spec if "jobs" in spec else {"env": "procgen/maze"} | spec
            jsonschema.validate(spec, spec_schema())
            load_spec(spec)
        elif language == "json":
            Change(**json.loads(code))
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_command(line, newest_job)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = Path(page.parent, path) if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
