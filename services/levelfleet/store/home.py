"""The home folder: one owner at a time, and how commands find the cluster that runs in it."""

import fcntl
import json
import os
import secrets
import shlex
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from ipaddress import ip_address
from itertools import count
from pathlib import Path

from levelfleet.core.errors import BadInput
from levelfleet.core.files import atomic_writer, write_atomically, write_json
from levelfleet.store.claims import Claims, Owner

PathLike = str | os.PathLike[str]

BULLETIN_NAME = "progress.jsonl"
_CHANGED_IN_PLACE = ("jobs.sqlite-*", "logs/*.log", "jobs/**/*.jsonl", "jobs/**/events.out.*")


@dataclass(frozen=True)
class ClusterInfo:
    address: str
    dashboard: str
    pid: int = field(default_factory=os.getpid)
    """Of the supervisor."""
    notes: list[str] = field(default_factory=list)
    page: str = ""

    def answers_from_afar(self) -> bool:
        """For another host, whose own loopback is of no use, and which a firewall may keep out."""
        name, _, port = self.address.rpartition(":")
        with suppress(OSError):
            if not ip_address(host := socket.gethostbyname(name)).is_loopback:
                socket.create_connection((host, int(port)), 2).close()
                return True
        return False


class Home:
    def __init__(self, path: PathLike | None = None) -> None:
        chosen = path or os.environ.get("LEVELFLEET_HOME")
        self.is_default = not chosen
        self.path = Path(chosen or "~/.levelfleet").expanduser().resolve()
        self.token_file = self.path / "token"
        self.logs = self.path / "logs"
        self._info_file = self.path / "cluster.json"
        self._lock_file = self.path / "lock"
        self.claims = Claims(self._lock_file)

    def or_free_sibling(self, beside_cluster: bool = False) -> "Home":
        """Lets runs go side by side when no one has chosen a home, or `beside_cluster` in any."""
        if not ((self.is_default and self.is_owned()) or (beside_cluster and self._announced())):
            return self
        siblings = (Home(f"{self.path}-{number}") for number in count(2))
        return next(home for home in siblings if not home.is_owned())

    @contextmanager
    def owned(self) -> Iterator[None]:
        """The kernel frees the lock when its holder dies. Another host's claim has to lapse."""
        with ExitStack() as stack:
            try:
                self.logs.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._lock_file.open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if stack.enter_context(self.claims.held()):
                    with suppress(OSError):  # if it wakes up, it writes to files that no one reads
                        _replace_by_copies(self.path.glob("jobs.sqlite*"))
                self._withdraw()
                self._unshare_hard_links()
            except BlockingIOError:
                if (owner := self.foreign_owner()) and self.claims.is_silent(owner):
                    raise BadInput(
                        f"{owner} has gone silent, but still holds {self._lock_file}; if it is "
                        "down and not just suspended, delete that file"
                    ) from None
                if owner:
                    raise self.claims.refusal(owner) from None
                raise BadInput(
                    f"a cluster already runs in {self.path}; give it the job with "
                    "`levelfleet submit`, or choose another --home"
                    if self.cluster()
                    else f"another run is using {self.path}; wait, or choose another --home"
                ) from None
            except OSError as error:
                raise BadInput(f"cannot use {self.path} as the home: {error.strerror}") from None
            stack.callback(self._withdraw)
            yield

    def _withdraw(self) -> None:
        for path in (self._info_file, self.path / BULLETIN_NAME):
            path.unlink(missing_ok=True)

    def foreign_owner(self) -> Owner | None:
        """While there is one, the store must not be opened here: SQLite's log needs one host."""
        return self.claims.foreign(self._is_locked)

    def is_owned(self) -> bool:
        owner = self.foreign_owner()
        return self._is_locked() or bool(owner and not self.claims.is_silent(owner))

    def _is_locked(self) -> bool:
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
        """The cluster that runs in it, once it is ready, if this host can reach it."""
        info = self._announced()
        return None if info and self.foreign_owner() and not info.answers_from_afar() else info

    def _announced(self) -> ClusterInfo | None:
        with suppress(OSError):
            fields, inode = json.loads(self._info_file.read_text()), self.path.stat().st_ino
            # A copy made of hard links shares the original's lock.
            if fields.pop("inode", inode) == inode and self.is_owned():
                return ClusterInfo(**fields)
        return None

    def command(self, *words: str) -> str:
        """A command line on this home, for a person to copy."""
        return shlex.join(["levelfleet", *words, "--home", str(self.path)])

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
            _replace_by_copies((*shared, store))


def resume_command(job_id: str, folder: str, is_stopping: bool = False) -> str:
    """For the job in this folder. `resume` needs a cluster, and `run --resume` starts its own."""
    home = Home(Path(folder).parent.parent)
    if not os.path.isfile(home.path / "jobs.sqlite"):  # noqa: PTH113 (it never raises)
        return shlex.join(["levelfleet", "resume", job_id])  # remote, or a download
    has_cluster = home.cluster() and not is_stopping
    return home.command(*(["resume"] if has_cluster else ["run", "--resume"]), job_id)


def _replace_by_copies(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with path.open("rb") as old, atomic_writer(path) as new:
            shutil.copyfileobj(old, new)


def ensure_token(path: Path, given: str | None = None) -> str:
    """The token that is given, or else the one in the file, or else a new one."""
    stored = path.read_text().strip() if path.exists() else None
    token = given or stored or secrets.token_hex(24)
    if token != stored:
        write_atomically(path, f"{token}\n".encode(), mode=0o600)
    return token
