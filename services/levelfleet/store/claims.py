"""Which host owns a home that several hosts see, whether or not its file system shares locks.

An owner keeps an empty file in the home, and touches it with each heartbeat. The file's name says
who it is, so a claim needs no free space, and is never half written.
"""

import logging
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from levelfleet.core.errors import BadInput
from levelfleet.core.settings import Settings

_PREFIX = "owner."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Owner:
    host: str
    slurm: str
    """Its Slurm job, if any."""
    boot: str
    lock: str
    network: str
    home: str
    """Its kernel's boot id, and the numbers of its lock file, network namespace and home."""
    nonce: str

    def __str__(self) -> str:
        return f"{self.host} (Slurm job {self.slurm})" if self.slurm else self.host

    def shares_lock_with(self, other: "Owner") -> bool:
        return (self.boot, self.lock) == (other.boot, other.lock)

    @property
    def way_there(self) -> str:
        """What to put before a command to run it beside this owner."""
        return f"srun --overlap --jobid {self.slurm}" if self.slurm else f"ssh {self.host}"


class Claims:
    def __init__(self, lock_file: Path) -> None:
        self._lock_file, self._folder = lock_file, lock_file.parent

    def foreign(self, is_locked: Callable[[], bool]) -> Owner | None:
        """An owner that has another lock or another loopback than we, and has not let go.

        Silence alone does not count, as our clock may be wrong, and its job may be suspended.
        """
        with suppress(OSError):
            me = self._me()
            for owner in self._owners(me):
                if owner.shares_lock_with(me):
                    if owner.network != me.network and is_locked():
                        return owner
                elif not (owner.host == me.host and self.is_silent(owner)):  # we have rebooted
                    return owner
        return None

    def silence(self, owner: Owner, now: float | None = None) -> float:
        """Seconds since its last heartbeat."""
        return (now or time.time()) - _stat(self._file(owner)).st_mtime

    def is_silent(self, owner: Owner) -> bool:
        with suppress(OSError):
            return self.silence(owner) > Settings.from_environment().owner_timeout
        return True

    def refusal(self, owner: Owner) -> BadInput:
        return BadInput(
            f"{self._folder} is in use on {owner}; wait, or choose another --home. To run a "
            f"command there, put `{owner.way_there}` before it"
        )

    @contextmanager
    def held(self) -> Iterator[bool]:
        """For the holder of the lock. Gives whether another host's owner was taken for dead."""
        settings, me, has_ousted = Settings.from_environment(), self._me(), False
        mine, released = self._file(me), threading.Event()
        try:
            while True:
                for owner in self._owners(me):
                    if not owner.shares_lock_with(me):
                        has_ousted |= self._outlast(owner, settings)
                    self._file(owner).unlink(missing_ok=True)
                mine.touch()
                if self._owners(me) == [me]:
                    break
                mine.unlink(missing_ok=True)  # two hosts came at once, and each may see the other
                time.sleep(random.SystemRandom().uniform(0, settings.heartbeat))
            for copied in self._files() - set(map(self._file, self._owners(me))):
                copied.unlink(missing_ok=True)
            beat = threading.Thread(target=self._beat, args=(mine, released, settings), daemon=True)
            beat.start()
            yield has_ousted
        finally:
            released.set()
            mine.unlink(missing_ok=True)

    def _outlast(self, owner: Owner, settings: Settings) -> bool:
        """Refuses at its next heartbeat. False if it lets go by itself."""
        with suppress(FileNotFoundError):
            last, has_told = _stat(self._file(owner)).st_mtime_ns, False
            while (silence := self.silence(owner, self._now())) <= settings.owner_timeout:
                if _stat(self._file(owner)).st_mtime_ns != last:
                    raise self.refusal(owner)
                if silence > 3 * settings.heartbeat and not has_told:
                    text = "%s has gone silent; taking over its home in %.0f s unless it answers"
                    _log.warning(text, owner, settings.owner_timeout - silence)
                    has_told = True
                time.sleep(settings.heartbeat / 4)
            return True
        return False

    def _now(self) -> float:
        """By the file server's clock, as hosts' own may differ."""
        os.utime(self._folder)
        return _stat(self._folder).st_mtime

    def _beat(self, mine: Path, released: threading.Event, settings: Settings) -> None:
        while not released.wait(settings.heartbeat):
            try:
                os.utime(mine)
            except OSError:
                with suppress(OSError):  # the file server may be away, or the home removed
                    files = set(self._folder.iterdir())
                    if mine not in files and self._lock_file in files and not released.is_set():
                        _log.error("another host has taken over %s", self._folder)
                        os._exit(1)  # whatever it saved now would overwrite that host's work

    def _owners(self, me: Owner) -> list[Owner]:
        owners = []
        for path in sorted(self._files()):
            with suppress(TypeError, FileNotFoundError):
                fields = parse_qsl(path.name.removeprefix(_PREFIX), keep_blank_values=True)
                owner = Owner(**dict(fields))
                # A copy of a home has the original's claim. But hosts may number files differently.
                may_be_copy = owner.boot == me.boot or path.stat().st_nlink > 1
                if not (may_be_copy and owner.home != me.home):
                    owners.append(owner)
        return owners

    def _files(self) -> set[Path]:
        return set(self._folder.glob(f"{_PREFIX}host=*"))

    def _file(self, owner: Owner) -> Path:
        return self._folder / (_PREFIX + urlencode(asdict(owner)))

    def _me(self) -> Owner:
        host = boot = socket.gethostname()
        lock = network = ""
        with suppress(OSError):
            facts = self._lock_file.stat()
            lock = f"{facts.st_dev}.{facts.st_ino}"
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
            network = str(Path("/proc/self/ns/net").stat().st_ino)
        slurm, home = os.environ.get("SLURM_JOB_ID", "")[:20], self._folder.stat().st_ino
        return Owner(host, slurm, boot, lock, network, str(home), secrets.token_hex(4))


def _stat(path: Path) -> os.stat_result:
    """NFS answers from its cache for up to a minute, unless the file is opened."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
