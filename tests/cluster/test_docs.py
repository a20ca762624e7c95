"""Follows each page of the manual as a reader would, block by block, on the shared cluster.

- `sh`: Levelfleet's commands are run, and `ID` is the job that the page started last. Other
  programs are never run, but the files and make targets that they name must exist.
- `python`: is run, in one namespace for the page.
- `output`: must be in what the block before it printed. `...` stands for anything.
- `yaml`: must be a valid spec. One that begins with `# NAME.yaml` is saved under that name, or must
  equal the example of that name.

Jobs run as written, except that a long train job is cut to two short updates.
"""

import json
import linecache
import os
import re
import shlex
import signal
import subprocess
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import av
import jsonschema
import pygame
import pytest
import typer
import yaml
from PIL import Image
from safetensors.numpy import load_file

from levelfleet import Client, load_spec, spec_schema
from levelfleet.cli import app
from levelfleet.core.formats.changes import Change
from tests.cluster.helpers import LEVELFLEET, ROOT
from tests.commands import attempt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_PROGRAMS = {
    ".", "deploy/slurm/install.sh", "docker", "export", "kubectl", "make", "openssl", "pip",
    "sbatch", "sudo", "tensorboard",
}  # fmt: skip
MOST_STEPS = 15_000
SHORT_TRAINING = {"steps": 512, "algorithm.rollout": 4, "algorithm.minibatches": 2}
SHORT_BENCHMARK = ["--seconds=1", "--gpus=0", "--set=network=nature", "--set=algorithm.epochs=1"]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shows(printed, expected):
    """Whether the output has these words in order, however they are spaced."""
    rest = " ".join(printed.split())
    for piece in filter(str.strip, expected.split("...")):
        _, found, rest = rest.partition(" ".join(piece.split()))
        if not found:
            return False
    return True


def check_file(path):
    """Opens what a command wrote, as the kind of file that its name promises."""
    match path.suffix:
        case ".html":
            assert "<svg" in path.read_text() or "<img" in path.read_text()
        case ".svg":
            assert ElementTree.parse(path).findall(".//{*}path")
        case ".gif":
            with Image.open(path) as picture:
                assert picture.n_frames > 1
        case ".mp4":
            with av.open(str(path)) as video:
                assert len(list(video.decode(video=0))) > 1
        case ".json":
            assert json.loads(path.read_text())
        case ".safetensors":
            assert load_file(path)
        case "":
            assert any(path.iterdir())
        case _:
            assert path.stat().st_size


def check_spec(code):
    spec = yaml.safe_load(code)
    if named := re.match(r"# (\S+\.yaml)\n", code):
        if (path := Path(named[1])).parent.name:
            assert spec == yaml.safe_load(path.read_text()), f"the page and {path} differ"
        else:
            path.write_text(code)
    elif "jobs" not in spec:  # a page may show one section alone
        spec = {"env": "procgen/maze"} | spec
    jsonschema.validate(spec, spec_schema())
    load_spec(named[1] if named else spec)


def check_other_program(words):
    assert words[0] in OTHER_PROGRAMS, f"nothing checks {words[0]}"
    for word in words:
        if re.match(r"(\./)?(deploy|examples|scripts)/|[\w-]+\.(txt|yml)$", word):
            assert (ROOT / word).exists()
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()


def check_completion():
    home = Path("a user").absolute()
    home.mkdir()
    # With a command after it, bash stays the parent, which is how the shell is recognised.
    script = ["bash", "-ec", '"$@" --install-completion; true', "-", *LEVELFLEET]
    subprocess.run(script, env=os.environ | {"HOME": str(home)}, check=True)
    assert "levelfleet" in (home / ".bashrc").read_text()


class Reader:
    def __init__(self, client, finished_runs):
        self._client = client
        self._finished_runs = finished_runs
        self._names = {"__name__": "__main__"}
        self._job_id = None
        self._printed = ""

    def follow(self, language, code):
        match language:
            case "sh":
                lines = code.replace("\\\n", "").splitlines()
                self._printed = "".join(map(self._type, lines))
            case "python":
                with redirect_stdout(StringIO()) as printed:
                    self._run_cell(code.replace('"ID"', repr(self._job_id)))
                self._printed = printed.getvalue()
            case "output":
                assert shows(self._printed, code), f"expected\n{code}\nin\n{self._printed}"
            case "yaml":
                check_spec(code)
            case "json":
                Change(**json.loads(code))
            case _:
                assert language in ("text", "toml"), f"nothing checks a block of {language}"

    def _run_cell(self, code):
        """As IPython does, which keeps the source of what a page defines."""
        name = f"<ipython-input-{abs(hash(code))}>"
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        exec(compile(code, name, "exec"), self._names)

    def _type(self, line):
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        match words:
            case ["levelfleet", "up" | "join" as name, *options]:
                # The shared cluster stands in for these, whose addresses are of other machines.
                typer.main.get_command(app).commands[name].make_context(name, options)
            case ["levelfleet", "--install-completion"]:
                check_completion()
            case ["levelfleet", "benchmark", *options]:
                return self._command("benchmark", *options, *SHORT_BENCHMARK)
            case ["levelfleet", "run", spec] | ["levelfleet", "submit", spec, "--wait"]:
                if spec not in self._finished_runs:  # several pages begin with the same job
                    self._finished_runs[spec] = self._command(*words[1:]), self._job_id
                printed, self._job_id = self._finished_runs[spec]
                return printed
            case ["levelfleet", *arguments]:
                return self._command(*arguments)
            case [_, *_]:
                check_other_program(words)
        return ""

    def _command(self, name, *arguments):
        arguments = [self._job_id if word == "ID" else word for word in arguments]
        outcome = attempt(name, *arguments)
        assert outcome.status == 0, outcome
        if name in ("run", "submit"):
            self._job_id = re.search(r"\bj[0-9a-f]{10}\b", outcome.out)[0]
        if name in ("run", "wait") or "--wait" in arguments:
            self._check_finished()
        elif name == "cancel":
            assert self._client.job(self._job_id).status().state == "cancelled"
        elif name == "delete":
            assert self._job_id not in [job.id for job in self._client.jobs()]
        else:
            assert outcome.out or name in ("play", "schema"), f"{name} printed nothing"
        for option, value in pairwise(arguments):
            if option in ("--out", "--record"):
                check_file(Path(value))
        return outcome.out

    def _check_finished(self):
        whole = self._client.job(self._job_id).status()
        for status in (whole, *whole.jobs):
            assert status.state == "succeeded"
            if status.kind == "experts":
                assert status.levels_solved == status.levels > 0
            elif status.kind == "train":
                assert status.steps >= status.budget > 0
                check_file(Path(status.policy))


@pytest.fixture(scope="module")
def finished_runs():
    return {}


@pytest.fixture
def keyboard(monkeypatch):
    """A window without a display, in which someone presses two arrows and then quits."""

    def events():
        while True:
            for key in (pygame.K_RIGHT, pygame.K_UP, pygame.K_ESCAPE):
                yield [pygame.event.Event(pygame.KEYDOWN, key=key)]

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    monkeypatch.setattr(pygame.event, "get", events().__next__)


@pytest.fixture
def reader(client, finished_runs, keyboard, tmp_path, monkeypatch):
    prepare = Client.prepare

    def shortened(self, spec, overrides=None):
        spec = prepare(self, spec, overrides)
        is_long = spec.kind == "train" and spec.steps > MOST_STEPS and spec.name != "benchmark"
        return load_spec(spec, SHORT_TRAINING) if is_long else spec

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVELFLEET_HOME", str(client.home))
    monkeypatch.setattr(signal, "signal", lambda *given: None)
    monkeypatch.setattr(Client, "prepare", shortened)
    monkeypatch.setattr(Client, "local", lambda *given, **options: Client(home=client.home))
    return Reader(client, finished_runs)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_pages_examples_work(page, reader):
    for language, code in blocks(page):
        reader.follow(language, code)


def test_output_that_differs_from_the_page_is_noticed():
    printed = "solved  3 of 4 levels\nstate   succeeded\n"
    assert shows(printed, "solved ... levels\nstate succeeded")
    assert not shows(printed, "solved 4 of 4 levels")
    assert not shows(printed, "state ... solved")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def links_of(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{os.path.relpath(target, ROOT)}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert not set(others) - {target for target, _ in links_of(readme)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_in_prose_have_the_options_that_they_are_given(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"`levelfleet ([a-z]+)([^`]*)`", prose_of(page)):
        known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        if name != "service":  # its options belong to its own commands
            assert set(re.findall(r"--[a-z-]+", rest)) <= known | {"--help"}, name + rest
