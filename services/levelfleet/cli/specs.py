"""Commands about specs, and what they can name. None needs a cluster."""

import json
import textwrap
from dataclasses import asdict
from typing import Annotated

from typer import Argument

import levelfleet
from levelfleet.cli.options import AsJson, HomeDir, Overrides, SpecPath, out_option
from levelfleet.cli.output import print_json, print_result, print_warnings, say, tell
from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.files import output_path, output_writer


def validate(
    spec: SpecPath, overrides: Overrides = None, home: HomeDir = None, as_json: AsJson = False
) -> None:
    """Print the resolved spec, and the memory that it needs. Starts nothing."""
    import yaml

    from levelfleet.client.uploads import folders_in, load_for_cluster
    from levelfleet.coordinator.scheduling.memory_needs import check_fits_here, describe_need
    from levelfleet.core.memory_limits import memory_limits
    from levelfleet.spec.code import without_probes
    from levelfleet.store.home import Home

    resolved = load_for_cluster(spec, overrides or (), folders_in(Home(home).path))
    print_warnings(resolved.warnings())
    for record in resolved.code_records:
        say(f"code: {textwrap.shorten(', '.join(record.snapshot.files), 400)}")
    try:
        check_fits_here(resolved, memory_limits())
        if need := describe_need(resolved):
            say(need)
    except SpecError as error:  # it may be meant for another machine
        print_warnings([f"{error}; it would be refused here"])
    fields = without_probes(resolved.to_dict())
    text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
    print_result(fields, text.rstrip(), as_json)


def schema(out: Annotated[str | None, out_option(".json [default: stdout]")] = None) -> None:
    """Print the JSON Schema of specs, for an editor."""
    if out is None:
        return print_json(levelfleet.spec_schema())
    with output_writer(output_path(out, (".json",))) as file:
        file.write(json.dumps(levelfleet.spec_schema(), indent=2).encode())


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
