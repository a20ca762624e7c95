"""A process that draws for the live page, so that no simulator runs in the coordinator."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from levelfleet.core.errors import BadInput

_IDLE_SECONDS = 120.0
_PATIENCE_SECONDS = 300.0


class Renderer:
    """Its process starts on demand, and ends once it has been idle for a while."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None

    async def make(self, order: str, job_folder: Path, level: int) -> bytes:
        async with self._turn:
            if self._timer:
                self._timer.cancel()
            try:
                asking = self._ask(json.dumps([order, str(job_folder), level]))
                is_made, data = await asyncio.wait_for(asking, _PATIENCE_SECONDS)
            except (OSError, EOFError, ValueError, asyncio.TimeoutError):
                self.close()
                raise BadInput("it could not be drawn; see the coordinator's log") from None
            except asyncio.CancelledError:  # nobody waits for it any more
                self.close()
                raise
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)
        if not is_made:
            raise BadInput(data.decode())
        return data

    async def _ask(self, line: str) -> tuple[bool, bytes]:
        if not self._process or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "levelfleet.client.drawing", stdin=PIPE, stdout=PIPE
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line.encode() + b"\n")
        is_made, size = json.loads(await self._process.stdout.readline())
        return is_made, await self._process.stdout.readexactly(size)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None
