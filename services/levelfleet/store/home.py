"""The home folder: one owner at a time, and how commands find the cluster that runs in it."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from levelfleet.core.errors import BadInput
from levelfleet.core.files import atomic_writer, write_atomically, write_json

PathLike = str | os.PathLike[str]

_CHANGED_IN_PLACE = ("jobs.sqlite-*", "logs/*.log", "jobs/**/*.jsonl", "jobs/**/events.out.*")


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

    def or_free_sibling(self, beside_cluster: bool = False) -> "Home":
        """Lets runs go side by side when no one has chosen a home, or `beside_cluster` in any."""
        if not ((self.is_default and self.is_owned()) or (beside_cluster and self.cluster())):
            return self
        siblings = (Home(f"{self.path}-{number}") for number in count(2))
        return next(home for home in siblings if not home.is_owned())

    @contextmanager
    def owned(self) -> Iterator[None]:
        """The kernel frees the lock when its holder dies, so a crash leaves nothing stale."""
        with ExitStack() as stack:
            try:
                self.logs.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._lock_file.open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._info_file.unlink(missing_ok=True)
                self._unshare_hard_links()
            except BlockingIOError:
                raise BadInput(
                    f"a cluster already runs in {self.path}; give it the job with "
                    "`levelfleet submit`, or choose another --home"
                    if self.cluster()
                    else f"another run is using {self.path}; wait, or choose another --home"
                ) from None
            except OSError as error:
                raise BadInput(f"cannot use {self.path} as the home: {error.strerror}") from None
            stack.callback(self._info_file.unlink, missing_ok=True)
            yield

    def is_owned(self) -> bool:
        with suppress(OSError), self._lock_file.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def replace_scratch(self, scratch: Path) -> None:
        """Removes the folder, with its secrets, that a supervisor left when it was killed.

        A copy of a home has the original's link, so the folder says which home it serves.
        """
        link = self.path / "scratch"
        with suppress(OSError):
            if (link / "owner").read_text() == self._identity():
                shutil.rmtree(link.readlink(), ignore_errors=True)
        (scratch / "owner").write_text(self._identity())
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(scratch)

    def announce(self, info: ClusterInfo) -> None:
        write_json(self._info_file, asdict(info) | {"inode": self.path.stat().st_ino})

    def cluster(self) -> ClusterInfo | None:
        """The cluster that runs here, once it is ready."""
        with suppress(OSError):
            fields, inode = json.loads(self._info_file.read_text()), self.path.stat().st_ino
            # A copy made of hard links shares the original's lock.
            if fields.pop("inode", inode) == inode and self.is_owned():
                return ClusterInfo(**fields)
        return None

    def token(self) -> str | None:
        with suppress(OSError):
            return self.token_file.read_text().strip()
        return None

    def _identity(self) -> str:
        """It outlasts a move, and no copy has it."""
        facts = self.path.stat()
        return f"{facts.st_dev}:{facts.st_ino}"

    def _unshare_hard_links(self) -> None:
        """Files that change in place must not be shared with a copy made of hard links."""
        store = self.path / "jobs.sqlite"
        if store.exists() and store.stat().st_nlink > 1:
            shared = (path for pattern in _CHANGED_IN_PLACE for path in self.path.glob(pattern))
            for path in (*shared, store):
                with path.open("rb") as old, atomic_writer(path) as new:
                    shutil.copyfileobj(old, new)


def ensure_token(path: Path, given: str | None = None) -> str:
    """The token that is given, or else the one in the file, or else a new one."""
    stored = path.read_text().strip() if path.exists() else None
    token = given or stored or secrets.token_hex(24)
    if token != stored:
        write_atomically(path, f"{token}\n".encode(), mode=0o600)
    return token
