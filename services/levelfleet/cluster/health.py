"""A health check that starts no Python: `rm $LEVELFLEET_HEALTH_FILE`.

The container's own process makes the file again once its part has passed a real check. So `rm`
succeeds only if that process is alive, and the part has been well since the last time.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from levelfleet.core.errors import ClusterError

_RETRY_SECONDS = 2.0


class HealthFile:
    def __init__(self, check: Callable[[], None]) -> None:
        """`check` raises unless the part is well."""
        named = os.environ.get("LEVELFLEET_HEALTH_FILE")
        self._path, self._check, self._due = Path(named) if named else None, check, 0.0

    def renew(self) -> None:
        if self._path and time.monotonic() > self._due and not self._path.exists():
            with suppress(ClusterError, OSError):
                self._check()
                self._path.touch()
            self._due = time.monotonic() + _RETRY_SECONDS
