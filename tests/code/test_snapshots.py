import io
import json
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from levelfleet import SpecError, load_spec
from levelfleet.code.names import CodeError
from levelfleet.code.output import Transcript
from levelfleet.code.running import current, load, running
from levelfleet.code.snapshot import Snapshot
from levelfleet.spec.job import amend, load_in
from levelfleet.spec.reading import apply_overrides


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def record_of(folder, code, **fields):
    write(folder, {"job.yaml": json.dumps({"env": "procgen/maze", "code": code} | fields)})
    return load_spec(folder / "job.yaml").code.record


def files_of(folder, code, **fields):
    return set(record_of(folder, code, **fields).snapshot.files) - {"job.yaml"}


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def test_a_file_brings_the_users_modules_that_it_imports(tmp_path, monkeypatch):
    write(tmp_path, {
        "work/idea.py": "import json, numpy, helper\ndef later():\n    from tools.a import x",
        "work/helper.py": "import elsewhere",
        "work/tools/a.py": "x = 1",
        "work/tools/table.csv": "1,2",
        "work/unrelated.py": "",
        "on_the_path/elsewhere.py": "",
    })  # fmt: skip
    monkeypatch.syspath_prepend(tmp_path / "on_the_path")
    expected = {"idea.py", "helper.py", "elsewhere.py", "tools/a.py", "tools/table.csv"}
    assert files_of(tmp_path / "work", "idea.py") == expected


@pytest.mark.parametrize(
    ("code", "module", "expected"),
    [
        (None, "idea", {"idea.py"}),
        ("src", "nets", {"nets.py", "data/levels.json"}),
        ("src/", "src.nets", {"src/nets.py", "src/data/levels.json"}),
        ("package", "package.nets", {"package/__init__.py", "package/nets.py"}),
        ("package/nets.py", "package.nets", {"package/__init__.py", "package/nets.py"}),
        (["idea.py", "src/data"], "idea", {"idea.py", "src/data/levels.json"}),
        (["src/nets.py", "src/data/levels.json"], "nets", {"nets.py", "data/levels.json"}),
    ],
)
def test_files_lie_where_their_names_need_them(tmp_path, code, module, expected):
    source = "def same(env):\n    return env"
    write(tmp_path, dict.fromkeys(("idea.py", "src/nets.py", "package/nets.py"), source))
    write(tmp_path, {"src/data/levels.json": "[]", "package/__init__.py": ""})
    env = {"id": "gym/CartPole-v1", "wrappers": [f"{module}:same"]}
    assert files_of(tmp_path, code, env=env) == expected


def test_ignored_files_and_secrets_are_left_out(tmp_path):
    kept = {"idea.py", "runs.py", "keep.csv", "sub/a.py", "tokens.json", "config.yaml"}
    others = (
        ".env", "prod.env", "sub/key.PEM", "id_rsa", "credentials.json", "a.csv", "runs/1/a.py",
        "sub/big.bin", "venv/pyvenv.cfg", "venv/lib/a.py", "__pycache__/a.pyc", "home/jobs.sqlite",
        "home/token", "keys.py", "client_secret_1.json", "wandb_api_key.txt", "hf_token.txt",
    )  # fmt: skip
    write(tmp_path / "work", dict.fromkeys((*kept, *others), ""))
    write(tmp_path, {".git/info/exclude": "keys.py", ".gitignore": "\ufeff*.csv\r\n!keep.csv\r\n"})
    write(tmp_path / "work", {"account.json": '{"key": "-----BEGIN PRIVATE' + ' KEY-----"}'})
    write(tmp_path / "work", {".gitignore": "runs/", "sub/.gitignore": "*.bin"})
    write(tmp_path / "work", {"idea.py": "def later():\n    import keys"})
    (tmp_path / "work/notes.txt").symlink_to(".env")
    os.mkfifo(tmp_path / "work/pipe")
    assert files_of(tmp_path / "work", ".") == kept


def test_a_folder_that_is_itself_ignored_can_still_be_named(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "scratch", "scratch/a.py": "import b"})
    write(tmp_path, {"scratch/b.py": ""})
    assert files_of(tmp_path / "scratch", "a.py") == {"a.py", "b.py"}


def test_too_much_is_refused_with_the_largest_files(tmp_path):
    write(tmp_path, {"idea.py": "", "a.pt": "", "data/b.npy": ""})
    os.truncate(tmp_path / "a.pt", 40 * 10**6)
    os.truncate(tmp_path / "data/b.npy", 70 * 10**6)
    with pytest.raises(SpecError, match=r"code: .*110 MB.*data/b.npy \(70.0 MB\), a.pt \(40.0"):
        record_of(tmp_path, ".")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("missing.py", "there is no file or folder missing.py"),
        ("idea", "did you mean idea.py"),
        (".env", "may hold secrets"),
        ("my-idea.py", "cannot import my-idea.py"),
        ("random.py", "would hide the library"),
        (["idea.py", "other/idea.py"], "would both be idea.py"),
        ("broken.py", "cannot import broken: broken.py:2: SyntaxError"),
        ("raising.py", "raising.py:1: ModuleNotFoundError: No module named 'nowhere'"),
        ("exits.py", "exits.py:1: SystemExit"),
        ("parses.py", "parses.py:2: RuntimeError: it reads the command line when it is imported"),
        ("submits.py", "submits.py:2: RuntimeError: it submits a job when it is imported"),
        ([["idea.py"]], "must be the path of a file"),
        ({"path": "idea.py"}, "must be the path of a file"),
        ("a\0b", "there is no file"),
    ],
)
def test_bad_code_is_refused_with_its_cause(tmp_path, code, message):
    write(tmp_path, dict.fromkeys(("idea.py", ".env", "my-idea.py", "random.py"), ""))
    write(tmp_path, {"other/idea.py": "", "broken.py": "\ndef (", "raising.py": "import nowhere"})
    write(tmp_path, {"exits.py": "raise SystemExit(2)"})
    write(tmp_path, {"parses.py": "import argparse\nargparse.ArgumentParser().parse_known_args()"})
    submits = f"levelfleet.run_serial({{}}, {str(tmp_path / 'home')!r})"
    write(tmp_path, {"submits.py": f"import levelfleet\n{submits}"})
    with pytest.raises(SpecError, match=f"^code: .*{message}"):
        record_of(tmp_path, code)


def test_the_commit_and_the_diff_give_the_snapshot_back(tmp_path):
    write(tmp_path, {"idea.py": "import new\nx = 1\n", "private.txt": "old\n"})
    git(tmp_path, "init", "-q"), git(tmp_path, "add", "."), git(tmp_path, "commit", "-qm", "a")
    write(tmp_path, {"idea.py": "import new\nx = 2\n", "private.txt": "secret\n", "new.py": ""})
    record = record_of(tmp_path, "idea.py")
    assert record.commit == git(tmp_path, "rev-parse", "HEAD")
    assert b"secret" not in record.diff and b"Not in git: new.py" in record.diff
    git(tmp_path, "checkout", ".")
    subprocess.run(["git", "apply"], input=record.diff, cwd=tmp_path, check=True)
    assert (tmp_path / "idea.py").read_bytes() == record.snapshot.files["idea.py"]


def test_the_recipe_follows_the_code_and_not_git_or_the_seed(tmp_path):
    def recipe(text, seed):
        write(tmp_path, {"idea.py": text})
        return load_spec({"env": "procgen/maze", "code": tmp_path / "idea.py", "seed": seed}).recipe

    first = recipe("x = 1", 0)
    git(tmp_path, "init", "-q"), git(tmp_path, "add", "."), git(tmp_path, "commit", "-qm", "a")
    assert first == recipe("x = 1", 1) != recipe("x = 2", 0)


def test_the_recipe_of_a_folder_ignores_its_specs_and_outputs(tmp_path):
    def recipe(name, seed):
        write(tmp_path, {name: f"\ufeffcode: .\r\nenv: procgen/maze\r\nseed: {seed}"})
        return load_spec(tmp_path / name).recipe

    write(tmp_path, {"idea.py": ""})
    first = recipe("a.yaml", 0)
    outputs = ("slurm-7.out", "got/spec.json", "got/status.json", "plots.ipynb", "report.html")
    write(tmp_path, dict.fromkeys(outputs, "{}"))
    assert first == recipe("a.yaml", 1) == recipe("b.yaml", 2)
    write(tmp_path, {"levels.yaml": "code: 7"})
    assert first != recipe("a.yaml", 0)


def test_a_compiled_package_beside_the_spec_is_a_library(tmp_path, monkeypatch):
    write(tmp_path, {"idea.py": "import fast", "fast/__init__.py": "", "fast/core.so": ""})
    monkeypatch.syspath_prepend(tmp_path)
    assert files_of(tmp_path, "idea.py") == {"idea.py"}
    del sys.modules["fast"]


def test_a_slip_in_a_modules_name_is_forgiven_or_corrected(tmp_path):
    def files(code, wrapper):
        return files_of(tmp_path, code, env={"id": "gym/CartPole-v1", "wrappers": [wrapper]})

    write(tmp_path, dict.fromkeys(("idea.py", "lib/nets.py"), "def same(env):\n    return env"))
    assert files(None, "idea: same") == {"idea.py"}
    for wrapper, meant in (("Idea:same", "idea"), ("nets:same", "lib.nets")):
        with pytest.raises(SpecError, match=f"did you mean {meant}\\?"):
            files(".", wrapper)


def test_threads_take_their_own_snapshots(tmp_path):
    write(tmp_path, {"slow.py": "import time\ntime.sleep(0.3)", "other.py": ""})
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(load_spec, {"env": "procgen/maze", "code": tmp_path / "slow.py"})
        while not (current() or slow.done()):
            time.sleep(0.001)
        assert files_of(tmp_path, "other.py") == {"other.py"}
    assert set(slow.result().code.record.snapshot.files) == {"slow.py"}


def test_a_pipeline_hands_code_down_and_a_matrix_varies_it(tmp_path, monkeypatch):
    write(tmp_path, {"a/idea.py": "x = 1", "b/idea.py": "x = 2", "common.py": ""})
    monkeypatch.chdir(tmp_path)
    maze = {"env": "procgen/maze"}
    jobs = {
        "plain": maze,
        "both": maze | {"matrix": {"code": ["a/idea.py", "b/idea.py"]}},
        "test": maze | {"kind": "evaluate", "policy": "$both"},
        "table": {"kind": "compare", "evaluations": ["$test"]},
    }
    spec = load_spec({"code": "common.py", "jobs": jobs})
    files = {key: job.code and job.code.record.snapshot.files for key, job in spec.jobs.items()}
    assert files == {
        "plain": {"common.py": b""},
        "both.1": {"idea.py": b"x = 1"},
        "both.2": {"idea.py": b"x = 2"},
        "test.1": {"idea.py": b"x = 1", "common.py": b""},
        "test.2": {"idea.py": b"x = 2", "common.py": b""},
        "table": None,
    }
    assert load_spec(spec).to_dict() == load_in(None, spec.to_dict()).to_dict() == spec.to_dict()


def test_a_resume_cannot_change_the_code(tmp_path):
    write(tmp_path, {"idea.py": ""})
    spec = load_spec({"env": "procgen/maze", "code": str(tmp_path / "idea.py")})
    for change in ("code=other.py", f"code.hash={'0' * 64}", "code=null"):
        with pytest.raises(SpecError, match="keeps the code that it began with"):
            amend(spec, [change])
    assert amend(spec, ["steps=1M"]).code == spec.code
    with pytest.raises(SpecError, match="what your code is given cannot change"):
        amend(spec, ["algorithm.losses.idea:small=1"])


def test_the_program_has_its_own_modules_back(tmp_path, monkeypatch):
    write(tmp_path, {"mine/__init__.py": "", "mine/part.py": "x = 0"})
    monkeypatch.syspath_prepend(tmp_path)
    from mine import part

    one, two = (Snapshot({"mine/__init__.py": b"", "mine/part.py": b"x = %d" % n}) for n in (1, 2))
    with running(one):
        with running(two):
            assert load("mine.part:x") == 2
        assert load("mine.part:x") == 1
    assert sys.modules.pop("mine.part") is part and sys.modules.pop("mine")
    with pytest.raises(CodeError, match="would import os"):
        load("os:getpid")


_NAMES = st.from_regex(r"[\w -]{1,8}(/[\w -]{1,8}){0,2}\.py", fullmatch=True)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.dictionaries(_NAMES, st.binary(), min_size=1), st.data())
def test_an_archive_gives_back_its_files_or_is_refused(files, data):
    snapshot = Snapshot(files, ["a"])
    loaded = Snapshot.loads(snapshot.archive, snapshot.hash)
    assert (loaded.files, loaded.imports) == (files, ("a",))
    damaged = bytearray(snapshot.archive)
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert Snapshot.loads(bytes(damaged), snapshot.hash).files == files
    except CodeError as error:
        assert "snapshot of its code" in str(error)


@pytest.mark.parametrize("path", ["../a.py", "/tmp/a.py", "a/../../b.py"])
def test_an_archive_cannot_name_a_path_outside_itself(path):
    with zipfile.ZipFile(data := io.BytesIO(Snapshot({}).archive), "a") as archive:
        archive.writestr(path, "")
    with pytest.raises(CodeError, match="holds the path"):
        Snapshot.loads(data.getvalue())


def test_a_flood_of_prints_is_cut_short_and_counted():
    transcript = Transcript()
    transcript.write("a\nidea.py:3: UserWarning: b\n10%\r20%\nunfin")
    assert transcript.take() == [
        ("info", "a"), ("warning", "idea.py:3: UserWarning: b"), ("info", "20%"),
    ]  # fmt: skip
    transcript.write("ished\n" + "step\n" * 50_000)
    first, *kept, notice = transcript.take(is_last=True)[0][1].splitlines()
    assert first == "unfinished" and len(kept) < 1100
    assert notice.startswith(f"({50_000 - len(kept):,} lines")


@pytest.mark.parametrize(
    ("written", "change", "expected"),
    [
        ({"losses": ["a:F", "a:g"]}, "losses.a:F.weight=2", {"a:F": {"weight": "2"}, "a:g": {}}),
        ({"losses": {"a.b:f": 0.1}}, "losses.a.b:f.Tau=2", {"a.b:f": {"weight": 0.1, "Tau": "2"}}),
        ({"bonuses": "a:f"}, "bonuses.a:g=3", {"a:f": {}, "a:g": "3"}),
        ({"wrappers": ["a:V", "a:W"]}, "wrappers.a:W.k=2", [{"a:V": {}}, {"a:W": {"k": "2"}}]),
        ({"wrappers": {"name": "a:W"}}, "wrappers.a:W.k=2", [{"name": "a:W", "k": "2"}]),
    ],
)
def test_an_override_keeps_what_a_short_form_said(written, change, expected):
    apply_overrides(data := {"section": written}, [f"section.{change}"])
    assert list(data["section"].values()) == [expected]


def test_an_override_keeps_the_case_of_users_options_alone():
    data = {"network": "a:Net", "algorithm": "ppo"}
    apply_overrides(data, ["Network.nLayers=2", "algorithm.Gamma=1"])
    assert [*data["network"], *data["algorithm"]] == ["name", "nLayers", "name", "gamma"]


def test_an_override_cannot_add_a_wrapper_by_a_slip():
    with pytest.raises(SpecError, match="there is no wrapper 'a:X'"):
        apply_overrides({"env": {"wrappers": ["a:W"]}}, ["env.wrappers.a:X.k=2"])
