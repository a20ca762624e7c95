"""The home folder: one owner at a time, and how commands find the cluster that runs in it."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from levelfleet.errors import BadInput
from levelfleet.files import write_atomically, write_json

PathLike = str | os.PathLike[str]


class HomeInUse(BadInput):
    pass


@dataclass(frozen=True)
class ClusterInfo:
    address: str
    dashboard: str
    pid: int = field(default_factory=os.getpid)
    """Of the supervisor."""
    notes: list[str] = field(default_factory=list)
    page: str = ""


class Home:
    def __init__(self, path: PathLike | None = None) -> None:
        chosen = path or os.environ.get("LEVELFLEET_HOME")
        self.is_default = not chosen
        self.path = Path(chosen or "~/.levelfleet").expanduser().resolve()
        self.token_file = self.path / "token"
        self.logs = self.path / "logs"
        self._info_file = self.path / "cluster.json"
        self._lock_file = self.path / "lock"

    def or_free_sibling(self) -> "Home":
        """Lets private clusters run side by side when no one has chosen a home."""
        if not (self.is_default and self.is_owned()):
            return self
        siblings = (Home(f"{self.path}-{number}") for number in count(2))
        return next(home for home in siblings if not home.is_owned())

    @contextmanager
    def owned(self) -> Iterator[None]:
        """The kernel frees the lock when its holder dies, so a crash leaves nothing stale."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = self._lock_file.open("a")
        except OSError as error:
            raise BadInput(f"cannot use {self.path} as the home: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HomeInUse(
                    f"a cluster already runs in {self.path}; give it the job with "
                    "`levelfleet submit`, or choose another --home"
                ) from None
            self._info_file.unlink(missing_ok=True)
            try:
                yield
            finally:
                self._info_file.unlink(missing_ok=True)

    def is_owned(self) -> bool:
        with suppress(OSError), self._lock_file.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def replace_scratch(self, scratch: Path) -> None:
        """Removes the folder, with its secrets, that a supervisor left when it was killed."""
        link = self.path / "scratch"
        if link.is_symlink() and (old := link.readlink()) != scratch and old.name.startswith("lf-"):
            shutil.rmtree(old, ignore_errors=True)
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(scratch)

    def announce(self, info: ClusterInfo) -> None:
        write_json(self._info_file, asdict(info))

    def cluster(self) -> ClusterInfo | None:
        """The cluster that runs here, once it is ready."""
        with suppress(OSError):
            info = ClusterInfo(**json.loads(self._info_file.read_text()))
            return info if self.is_owned() else None
        return None

    def token(self) -> str | None:
        with suppress(OSError):
            return self.token_file.read_text().strip()
        return None


def ensure_token(path: Path, given: str | None = None) -> str:
    """The token that is given, or else the one in the file, or else a new one."""
    stored = path.read_text().strip() if path.exists() else None
    token = given or stored or secrets.token_hex(24)
    if token != stored:
        write_atomically(path, f"{token}\n".encode(), mode=0o600)
    return token
