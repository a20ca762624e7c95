"""Loads Procgen's C++ library, with no more images than a game needs.

The library decodes all 16 games' images once for each process: 350 MB, and seconds of work. Most
of that is the scenery of five platform games. The other games get a private copy of the library,
which finds a tiny image in place of each of those. The installed library is never given stand-ins,
as the user's own Procgen envs share it.

Search gets a blind copy, which draws nothing. Drawing is most of what a step costs.
"""

import ctypes
import io
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char, c_char_p, c_int, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from elftools.elf.elffile import ELFFile

from levelfleet.core.errors import TaskError

PLATFORM_GAMES = ("climber", "coinrun", "jumper", "miner", "ninja")
_PLATFORM_FOLDERS = ("platform_backgrounds", "platform_backgrounds_2", "kenney/Players")
# A sprite's shape can set its entity's size, so a blind copy goes only without these.
_BACKGROUNDS = (
    "platform_backgrounds", "platform_backgrounds_2", "space_backgrounds", "topdown_backgrounds",
    "water_backgrounds",
)  # fmt: skip
# Drawing a frame, converting it, and writing a random generator out as text. None has a result.
_SKIPPED_WHEN_BLIND = (
    "_ZN4Game13render_to_bufEPviib", "_Z15bgr32_to_rgb888PvS_ii",
    "_ZN7RandGen9serializeEP11WriteBuffer",
)  # fmt: skip
_RETURN = b"\xc3"  # x86-64, which is all that Procgen is built for
_STAND_IN = "misc_assets/iconCircle_white.png"
_BYTES, _INT32 = 1, 2

_loading = threading.Lock()
has_all_images = threading.Event()
"""Set once the installed library holds every image, when a copy would only add memory."""


class _Option(Structure):
    _fields_: ClassVar = [
        ("name", c_char * 128), ("dtype", c_int), ("count", c_int), ("data", c_char_p)
    ]  # fmt: skip


class _Options(Structure):
    _fields_: ClassVar = [("items", POINTER(_Option)), ("count", c_int)]


def library_for(game: str) -> ctypes.CDLL:
    with _loading:
        needs_all = game in PLATFORM_GAMES or has_all_images.is_set()
        return _full_library() if needs_all else _light_library() or _full_library()


def blind_library() -> ctypes.CDLL:
    """Its frames stay as they are, and its saved states lack the random generators."""
    with _loading:
        return _blind_library()


def make_handle(library: ctypes.CDLL, slots: int, **options: str | int) -> int:
    items = (_Option * len(options))(*(_option(*each) for each in options.items()))
    return library.libenv_make(slots, _Options(items, len(items)))


def _option(name: str, value: str | int) -> _Option:
    if isinstance(value, str):
        return _Option(name.encode(), _BYTES, len(text := os.fsencode(value)), text)
    if isinstance(value, bool):
        return _Option(name.encode(), _BYTES, 1, bytes([value]))
    return _Option(name.encode(), _INT32, 1, value.to_bytes(4, "little", signed=True))


@cache
def _full_library() -> ctypes.CDLL:
    library = _open(_installed())
    _load_images(library, _data() / "assets")
    has_all_images.set()
    return library


@cache
def _light_library() -> ctypes.CDLL | None:
    try:
        return _private_copy(_installed().read_bytes(), _PLATFORM_FOLDERS)
    except OSError:  # the temporary folder is full, or may hold no programs
        return None


@cache
def _blind_library() -> ctypes.CDLL:
    program = bytearray(_installed().read_bytes())
    elf = ELFFile(io.BytesIO(program))
    symbols: Any = elf.get_section_by_name(".symtab")
    for name in _SKIPPED_WHEN_BLIND:
        if not (found := symbols and symbols.get_symbol_by_name(name)):
            raise TaskError("this build of Procgen cannot be searched; install that of procgen.txt")
        (offset,) = elf.address_offsets(found[0]["st_value"])
        program[offset : offset + len(_RETURN)] = _RETURN
    try:
        return _private_copy(bytes(program), _BACKGROUNDS)
    except OSError as error:
        advice = "set TMPDIR to a folder that has room, and may hold programs"
        raise TaskError(f"cannot load a copy of Procgen ({error}); {advice}") from None


def _private_copy(program: bytes, hidden: Sequence[str]) -> ctypes.CDLL:
    """It finds stand-ins for the images in these folders."""
    _open(_installed())  # brings in its Qt, which a copy elsewhere would not find
    with TemporaryDirectory(prefix="levelfleet-procgen-") as folder:
        (copy := Path(folder, _installed().name)).write_bytes(program)
        library = _open(copy)
        _link_images(Path(folder), Path("assets"), [Path("assets", each) for each in hidden])
        _load_images(library, Path(folder, "assets"))
    return library


def _link_images(root: Path, path: Path, hidden: Sequence[Path]) -> None:
    source, is_hidden = _data() / path, any(map(path.is_relative_to, hidden))
    if source.is_dir() and (is_hidden or any(each.is_relative_to(path) for each in hidden)):
        (root / path).mkdir()
        for child in source.iterdir():
            _link_images(root, path / child.name, hidden)
    else:
        (root / path).symlink_to(_data() / "assets" / _STAND_IN if is_hidden else source)


def _load_images(library: ctypes.CDLL, folder: Path) -> None:
    """A library's first env loads them."""
    options = {"num_levels": 1, "start_level": 0, "num_actions": 15, "num_threads": 0}
    handle = make_handle(library, 1, env_name="maze", resource_root=f"{folder}/", **options)
    library.libenv_close(handle)


def _open(path: Path) -> ctypes.CDLL:
    # As gym3 does: a process may hold another Qt, such as OpenCV's.
    library = ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    for name, result, *arguments in (
        ("libenv_make", c_void_p, c_int, _Options),
        ("libenv_set_buffers", None, c_void_p, c_void_p),
        ("libenv_act", None, c_void_p),
        ("libenv_observe", None, c_void_p),
        ("libenv_close", None, c_void_p),
        ("get_state", c_int, c_void_p, c_int, c_void_p, c_int),
        ("set_state", None, c_void_p, c_int, c_char_p, c_int),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _installed() -> Path:
    return _data() / "prebuilt" / "libenv.so"


@cache
def _data() -> Path:
    package = find_spec("procgen")  # importing it would import gym and gym3 too
    if not (package and package.origin):
        raise ModuleNotFoundError("No module named 'procgen'", name="procgen")
    return Path(package.origin).resolve().with_name("data")
