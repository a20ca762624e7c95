"""`levelfleet list`."""

import json
import textwrap
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from levelfleet.cli.options import AsJson, HomeDir
from levelfleet.cli.output import print_json
from levelfleet.cli.stdout import tell
from levelfleet.core.errors import BadInput


def list_catalogue(
    wanted: Annotated[
        str | None,
        Argument(metavar="[WHAT]", help="agents, parts, networks or envs; or one's name."),
    ] = None,
    home: HomeDir = None,
    as_json: AsJson = False,
) -> None:
    """Show the agents, parts, networks and envs that are installed here, with their options."""
    from levelfleet import catalogue
    from levelfleet.spec.values import suggest

    shown = every = catalogue()
    if wanted:
        word = wanted.lower()
        matches = {k: [e for e in es if word in (k, e.name)] for k, es in every.items()}
        if not (shown := {kind: entries for kind, entries in matches.items() if entries}):
            names = [*every, *(entry.name for entries in every.values() for entry in entries)]
            raise BadInput(f"nothing is called {wanted[:60]!r}; {suggest(word, names)}")
    if as_json:
        return print_json({kind: list(map(asdict, entries)) for kind, entries in shown.items()})
    for kind, entries in shown.items():
        tell(kind)
        for entry in entries:
            tell(f"  {entry.name}: {entry.summary}")
            pairs = ((n, json.dumps(v, separators=(",", ":"))) for n, v in entry.options.items())
            _print_words([name if v == "null" else f"{name}={v}" for name, v in pairs])
            _print_words(entry.ids)


def _print_words(words: list[str]) -> None:
    for line in textwrap.wrap("  ".join(words), 94, break_on_hyphens=False, break_long_words=False):
        tell(f"      {line}")
