"""An agent's experience, such as a `ReplayBuffer`, in files beside the checkpoint of a stop.

It can take gigabytes, so it goes in several files, and only one of them is in memory at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.policy import EXPERIENCE_FORMAT
from levelfleet.core.formats.tensors import Arrays, prefixed
from levelfleet.core.layout import experience_name, task_folder_name
from levelfleet.core.records import Records, TaskFiles

_FILE_BYTES = 16 << 20
_HEADER_BYTES_OF_AN_ARRAY = 128


def save_experience(
    records: Records, steps: int, attempt: int, options: dict[str, Any], chunks: Iterable[Arrays]
) -> None:
    """`options` are those that the chunks depend on."""
    for number, (arrays, is_last) in enumerate(_in_files(chunks)):
        header = {"attempt": attempt, "number": number, "is_last": is_last, "options": options}
        files = TaskFiles(
            experience=EXPERIENCE_FORMAT.dumps(header, arrays), experience_number=number
        )
        records.save(steps, files)


def read_experience(
    records: Records, level: int | None, attempt: int, options: dict[str, Any]
) -> Iterator[Arrays]:
    """The chunks that this attempt saved, in their order."""
    for number in count():
        path = task_folder_name(level) + experience_name(number)
        header, arrays = EXPERIENCE_FORMAT.loads(records.read_file(path))
        if (header["attempt"], header["number"]) != (attempt, number):
            raise BadInput(f"{path} belongs to another checkpoint")
        if changed := [name for name in options if options[name] != header["options"].get(name)]:
            raise BadInput(f"algorithm.{changed[0]} has changed")
        chunks: dict[int, Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            index, _, key = name.partition("/")
            chunks[int(index)][key] = array
        yield from (chunks[index] for index in sorted(chunks))
        if header["is_last"]:
            return


def _in_files(chunks: Iterable[Arrays]) -> Iterator[tuple[Arrays, bool]]:
    """Each file's arrays, and whether it is the last."""
    arrays: Arrays = {}
    size = 0
    for index, chunk in enumerate(chunks):
        if size >= _FILE_BYTES:
            yield arrays, False
            arrays, size = {}, 0
        arrays |= prefixed(str(index), chunk)
        size += sum(array.nbytes + _HEADER_BYTES_OF_AN_ARRAY for array in chunk.values())
    yield arrays, True
