"""The window of `levelfleet play`."""

import os
from typing import TYPE_CHECKING, Any

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import pygame

from levelfleet.core.errors import BadInput

if TYPE_CHECKING:
    from levelfleet.cli.play.session import Session

_SIDE = 640
_LINE = 22
_NO_DISPLAY = (
    "play opens a window, and there is no display{}; use a desktop or `ssh -X`, or watch with "
    "`levelfleet video`"
)


def open_display() -> None:
    # Left to search for one, SDL has other libraries print errors of their own.
    if not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
        raise BadInput(_NO_DISPLAY.format(""))
    try:
        pygame.display.init()
    except pygame.error as error:
        raise BadInput(_NO_DISPLAY.format(f" ({error})")) from None
    if pygame.display.get_driver() in ("offscreen", "dummy"):  # SDL falls back on these
        raise BadInput(_NO_DISPLAY.format(""))


def run_window(session: "Session") -> None:
    pygame.font.init()
    height, width = session.episode.picture.shape[:2]
    size = (width * _SIDE // max(height, width), height * _SIDE // max(height, width))
    screen = pygame.display.set_mode((_SIDE, size[1] + 3 * _LINE + 8))
    font, clock, held = pygame.font.Font(None, _LINE), pygame.time.Clock(), set[str]()
    try:
        while (tapped := _read_keys(session, held)) is not None:
            session.tick(held | tapped)
            _draw(session, screen, font, size)
            clock.tick(session.episode.camera.render_fps)
    finally:
        session.close()
        pygame.quit()


def _read_keys(session: "Session", held: set[str]) -> set[str] | None:
    """Those that went down since the last frame, however briefly. None means to quit."""
    tapped = set()
    for event in pygame.event.get():
        if event.type == pygame.QUIT:
            return None
        if event.type == pygame.KEYUP:
            held.discard(pygame.key.name(event.key))
        elif event.type == pygame.KEYDOWN:
            if (key := pygame.key.name(event.key)) == "escape":
                return None
            tapped.add(key)
            held.add(key)
            session.press(key, held)
    return tapped


def _draw(session: "Session", screen: Any, font: Any, size: tuple[int, int]) -> None:
    picture = pygame.surfarray.make_surface(session.episode.picture.swapaxes(0, 1))
    screen.fill("#14171d")
    screen.blit(pygame.transform.smoothscale(picture, size), ((_SIDE - size[0]) // 2, 0))
    for row, text in enumerate((session.caption, session.controls.help, session.help)):
        words = font.render(text, True, "#98a1b3" if row else "white")
        screen.blit(words, (8, size[1] + 8 + row * _LINE))
    pygame.display.set_caption(f"Levelfleet: {session.caption}")
    pygame.display.flip()
