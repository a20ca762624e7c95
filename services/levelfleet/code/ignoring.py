"""Which files of a folder belong in a snapshot."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from levelfleet.core.layout import SPEC_NAME, STATUS_NAME

_SECRETS = GitIgnoreSpec.from_lines((
    ".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pypirc", ".git-credentials",
    "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*", "kaggle.json",
    "token", "token.txt", "token.json", "credentials", "credentials.*", "secrets", "secrets.*",
    "client_secret*", "*api_key*", "*apikey*", "*[_-]token", "*[_-]token.txt", "*[_-]key.txt",
))  # fmt: skip
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")
# Specs and outputs change from run to run, and would give each seed a recipe of its own.
_LITTER = GitIgnoreSpec.from_lines((
    ".*", "__pycache__/", "*.pyc", "*~", "*.egg-info/", "*.ipynb", "*.log", "nohup.out",
    "slurm-*.out", "events.out.tfevents.*", "wandb/", "report.html", "video.mp4",
))  # fmt: skip
_SPEC_KEYS = [re.compile(rb'(?m)(^|")(%s)"? *:' % keys) for keys in (b"code", b"env|jobs|matrix")]
_NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "jobs.sqlite")
"""A folder with one of these is an installation, or a Levelfleet home."""

_Rules = list[tuple[Path, GitIgnoreSpec]]


def is_secret(path: Path) -> bool:
    is_named_so = any(_SECRETS.match_file(each.name.lower()) for each in (path, path.resolve()))
    return is_named_so or bool(_PRIVATE_KEY.search(_head(path)))


def is_ignored(path: Path) -> bool:
    return _is_left_out(path, _rules_for(path.parent))


def files_in(folder: Path) -> Iterator[Path]:
    """Without what git would ignore, even outside a repository; hidden files; outputs; secrets."""
    return _walk(folder, _rules_for(folder))


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _is_left_out(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, rules + _read(path, path / ".gitignore"))


def _is_left_out(path: Path, rules: _Rules) -> bool:
    if _matches(path, [(path.parent, _LITTER)], rules) or is_secret(path):
        return True
    if path.is_dir():
        is_job = (path / SPEC_NAME).exists() and (path / STATUS_NAME).exists()
        return is_job or any((path / name).exists() for name in _NOT_SOURCE)
    may_be_spec = path.suffix in (".yaml", ".yml", ".json")
    return may_be_spec and all(key.search(_head(path)) for key in _SPEC_KEYS)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(8192).removeprefix(BOM_UTF8)


def _matches(path: Path, *lists: _Rules) -> bool:
    """In each list, the last rule with an opinion decides."""
    end = "/" * path.is_dir()
    for rules in lists:
        opinions = (r.check_file(f"{path.relative_to(base)}{end}").include for base, r in rules)
        if [False, *(opinion for opinion in opinions if opinion is not None)][-1]:
            return True
    return False


def _rules_for(folder: Path) -> _Rules:
    """Those that would ignore the folder itself are void, as it was asked for."""
    top = repository_of(folder) or folder
    personal = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "git/ignore"
    rules = _read(top, personal) + _read(top, top / ".git/info/exclude")
    for each in reversed((folder, *folder.parents)):
        if each.is_relative_to(top):
            rules = [] if each != top and _matches(each, rules) else rules
            rules += _read(each, each / ".gitignore")
    return rules


def _read(base: Path, file: Path) -> _Rules:
    with suppress(OSError):
        lines = file.read_text("utf-8-sig", "replace").splitlines()
        return [(base, GitIgnoreSpec.from_lines(lines))]
    return []
