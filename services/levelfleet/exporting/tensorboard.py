"""TensorBoard's event files, made of its own messages, which are imported on first use.

Its reader and writer compute checksums in Python, too slowly to take back a long run's steps.
"""

import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from levelfleet.core.files import atomic_writer, write_atomically

Point = tuple[float, float, Mapping[str, float]]
"""A step, a Unix time, and values by tag."""

_PREFIX = "events.out.tfevents."
_MAX_RECORD_BYTES = 2**20
_EMPTY_FILE_SECONDS = 600


class Events:
    """One run, as TensorBoard calls a folder of event files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def append(self, points: Iterable[Point]) -> None:
        files = self._files() or [self._replace(())]
        with files[-1].open("ab") as file:
            file.writelines(map(_record_of, points))

    def write(self, points: Iterable[Point]) -> None:
        """In place of all that it held."""
        self._replace(map(_record_of, points))

    def rewind(self, steps: int) -> None:
        if files := self._files():
            with files[-1].open("rb") as file:
                self._replace(record for step, record in _records_in(file) if step <= steps)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{_PREFIX}*"))

    def _replace(self, records: Iterable[bytes]) -> Path:
        """Under a later name, so that a TensorBoard which has the old file open moves on."""
        old, now = self._files(), time.time()
        path = self._folder / f"{_PREFIX}{now:.6f}"
        with atomic_writer(path, durable=False) as file:
            file.write(_record(wall_time=now, file_version="brain.Event:2"))
            file.write(_record(wall_time=now, session_log={"status": "START"}))
            file.writelines(records)
        for each in set(old) - {path}:
            # TensorBoard would wait for ever if the file that it is reading vanished.
            if (facts := each.stat()).st_size:
                write_atomically(each, b"", durable=False)
            elif now - facts.st_mtime > _EMPTY_FILE_SECONDS:
                each.unlink()
        return path


def _record_of(point: Point) -> bytes:
    step, when, values = point
    scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
    return _record(wall_time=when, step=int(step), summary={"value": scalars})


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    data = Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _records_in(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Those that hold scalars, each with its step, up to any that a crash cut short."""
    from tensorboard.compat.proto.event_pb2 import Event

    with suppress(struct.error, DecodeError):
        while (length := struct.unpack_from("<Q", head := file.read(12))[0]) < _MAX_RECORD_BYTES:
            data, checksum = file.read(length), file.read(4)
            if checksum != _checksum(data):
                return
            if (event := Event.FromString(data)).HasField("summary"):
                yield event.step, head + data + checksum
