"""`levelfleet list`."""

import json
import textwrap
from dataclasses import asdict
from typing import Annotated

from typer import Argument

import levelfleet
from levelfleet.cli.options import AsJson, HomeDir
from levelfleet.cli.output import print_json
from levelfleet.cli.stdout import tell
from levelfleet.core.errors import BadInput


def list_catalogue(
    wanted: Annotated[
        str | None,
        Argument(
            metavar="[WHAT]", help="agents, parts, networks, envs, jobs or sections; or one's name."
        ),
    ] = None,
    home: HomeDir = None,
    as_json: AsJson = False,
) -> None:
    """Show all that a spec can name here. Given one name, describe each of its options."""
    from levelfleet.spec.values import suggest

    shown = every = levelfleet.catalogue()
    if word := (wanted or "").lower():
        matches = {k: [e for e in es if word in (k, e.name)] for k, es in every.items()}
        if not (shown := {kind: entries for kind, entries in matches.items() if entries}):
            names = [*every, *(entry.name for entries in every.values() for entry in entries)]
            raise BadInput(f"nothing is called {str(wanted)[:60]!r}; {suggest(word, names)}")
    if as_json:
        return print_json({kind: list(map(asdict, entries)) for kind, entries in shown.items()})
    for kind, entries in shown.items():
        tell(kind)
        for entry in entries:
            tell(f"  {entry.name}: {entry.summary}")
            pairs = ((n, json.dumps(v, separators=(",", ":"))) for n, v in entry.options.items())
            options = {name: name if v == "null" else f"{name}={v}" for name, v in pairs}
            if entry.name == word:
                for name, option in options.items():
                    _print_wrapped(option)
                    _print_wrapped(entry.descriptions[name], indent=10)
            else:
                _print_wrapped("  ".join(options.values()))
            _print_wrapped("  ".join(entry.ids))


def _print_wrapped(text: str, indent: int = 6) -> None:
    for line in textwrap.wrap(text, 100 - indent, break_on_hyphens=False, break_long_words=False):
        tell(" " * indent + line)
