"""Writes docs/reference/ from the code. With --check, only compares it, and wants every field of
a built-in section described."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import TypeAdapter

from levelfleet.cli import app
from levelfleet.spec import registry
from levelfleet.spec.agents import AgentSpec, agent_section
from levelfleet.spec.catalogue import Entry, catalogue, plain_defaults, summary_of
from levelfleet.spec.values import Section

FOLDER = Path(__file__).resolve().parent.parent / "docs/reference"
NOTICE = "<!-- Made from the code by `make reference`. Change the docstrings, not this page. -->"
DEFAULTS = "Where no default is shown, the description or a preset says what applies."
BOUNDS = {
    "at least": ("ge", "minimum"),
    "above": ("gt", "exclusiveMinimum"),
    "at most": ("le", "maximum"),
    "below": ("lt", "exclusiveMaximum"),
}
Catalogue = Mapping[str, list[Entry]]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(value: Any) -> str:
    """As in a YAML spec."""
    return "" if value is None else "`" + json.dumps(value).replace('"', "") + "`"


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(code, names))


def subclasses(base: type[Section]) -> Iterator[type[Section]]:
    for section in base.__subclasses__():
        yield section
        yield from subclasses(section)


def section_of(entry: Entry) -> type[Section]:
    return next(
        section
        for section in subclasses(Section)
        if summary_of(section) == entry.summary and entry.options.keys() <= {*section.model_fields}
    )


def sections_in(annotation: Any) -> list[type[Section]]:
    if inner := get_args(annotation):
        return [section for each in inner for section in sections_in(each)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, Section) else []


def defaults_of(section: type[Section]) -> dict[str, Any]:
    fields = section.model_fields.items()
    return plain_defaults({name: None if f.is_required() else f.default for name, f in fields})


def allowed(section: type[Section], name: str) -> str:
    """A field's choices or its range."""
    field = section.model_fields[name]
    if inner := sections_in(field.annotation):
        return "a number or a schedule" if inner[0].__name__ == "Schedule" else ""
    schema = TypeAdapter(Annotated[(field.annotation, *field.metadata, None)]).json_schema()
    schema |= schema.get("anyOf", [{}])[0]
    schema |= schema.get("items", {})
    limits = ((words, schema[k]) for words, keys in BOUNDS.items() for k in keys if k in schema)
    return listed(schema.get("enum", ())) or ", ".join(
        f"{words} {limit:,}" for words, limit in limits if abs(limit) < 10**9
    )


def options_table(section: type[Section], defaults: Mapping[str, Any]) -> str:
    described = section.descriptions()
    rows = [(code(n), code(v), allowed(section, n), described[n]) for n, v in defaults.items()]
    return table(("Option", "Default", "Values", "Description"), rows) if rows else ""


def chapter(entry: Entry, depth: int = 2) -> Iterator[str]:
    yield f"{'#' * depth} `{entry.name}`"
    yield entry.summary
    yield options_table(section_of(entry), entry.options)


def jobs(known: Catalogue) -> Iterator[str]:
    yield f"# Jobs\n\nThe fields of each `kind` of job, and the sections that they hold. {DEFAULTS}"
    for title, kind in (("Kinds", "jobs"), ("Sections", "sections")):
        yield f"## {title}"
        for entry in known[kind]:
            yield from chapter(entry, depth=3)


def envs(known: Catalogue) -> Iterator[str]:
    yield f"# Envs\n\nThe options of `env`, by the family with which its `id` begins. {DEFAULTS}"
    for entry in known["envs"]:
        yield from chapter(entry)
        if entry.name == "gym":
            yield "Its ids depend on what is installed; `levelfleet list gym` shows them."
        else:
            yield f"Games: {listed(each.partition('/')[2] for each in entry.ids)}."


def networks(known: Catalogue) -> Iterator[str]:
    yield f"# Networks\n\nThe options of `network`, by its `name`. {DEFAULTS}"
    for entry in known["networks"]:
        yield from chapter(entry)


def parts(known: Catalogue) -> Iterator[str]:
    yield f"# Parts\n\nEach is a section of `algorithm`, as in `rnd: {{weight: 0.3}}`. {DEFAULTS}"
    for entry in known["parts"]:
        yield from chapter(entry)


def agents(known: Catalogue) -> Iterator[str]:
    yield (
        "# Agents\n\nThe options of `algorithm`, by its `name`. An agent's presets are its "
        "defaults for each family of envs. The columns `expert` and `continuous` hold what changes "
        "in an experts job, and for continuous actions."
    )
    part_names = [entry.name for entry in known["parts"]]
    shared = {n: v for n, v in defaults_of(AgentSpec).items() if n not in ("name", *part_names)}
    yield "## Options of every gradient agent"
    yield options_table(AgentSpec, shared)
    yield f"They can also take [parts](parts.md): {listed(part_names)}."
    covered = {section_of(entry) for entry in (*known["sections"], *known["parts"])}
    for entry in known["agents"]:
        section = agent_section(entry.name)
        yield f"## `{entry.name}`\n\n{entry.summary}"
        like = next(each for each in known["agents"] if is_alike(agent_section(each.name), section))
        if like is not entry:
            changes = {n: v for n, v in entry.options.items() if v != like.options.get(n)}
            yield f"It has the options and presets of `{like.name}`" + (
                f", with {code(changes)}." if changes else "."
            )
            continue
        defaults, described = defaults_of(section), section.descriptions().items()
        common = [(n, text) for n, text in AgentSpec.descriptions().items() if n in shared]
        own = [n for n, text in described if n in entry.options and (n, text) not in common]
        own += [n for n in shared if n in entry.options and defaults[n] != shared[n]]
        yield options_table(section, {n: defaults[n] for n in own if n not in part_names})
        for name in entry.options:
            for inner in set(sections_in(section.model_fields[name].annotation)) - covered:
                yield f"The options of `{name}`:\n\n{options_table(inner, defaults_of(inner))}"
        if unused := [name for name in shared if name not in entry.options]:
            yield f"It does not use {listed(unused)}."
        presets = section.presets.values()
        names = [name for name in entry.options if any(name in preset for preset in presets)]
        rows = [(code(name), *(code(preset.get(name)) for preset in presets)) for name in names]
        yield table(("Preset", *section.presets), rows) if rows else ""


def is_alike(one: Any, other: Any) -> bool:
    return (one.presets, one.descriptions()) == (other.presets, other.descriptions())


def commands(known: Catalogue) -> Iterator[str]:
    yield "# Commands\n\nWhat `levelfleet COMMAND --help` prints, for every command."
    root: Any = typer.main.get_command(app)
    yield from subcommands(root.context_class(root, info_name="levelfleet"))


def subcommands(parent: Any) -> Iterator[str]:
    for name, command in getattr(parent.command, "commands", {}).items():
        context = command.context_class(command, parent, name)
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        yield f"## `{context.command_path}`\n\n{command.help}\n\n    {usage}"
        records = filter(None, (option.get_help_record(context) for option in command.params))
        if rows := [(f"`{words}`", re.sub(" +", " ", text)) for words, text in records]:
            yield table(("Argument or option", "Description"), rows)
        yield from subcommands(context)


def undescribed() -> list[str]:
    """A field is named once, in the class that first declares it."""
    return sorted(
        {
            f"{section.__module__}: {section.__name__}.{name}"
            for section in subclasses(Section)
            for name, text in section.descriptions().items()
            if not text
            and not any(name in getattr(b, "model_fields", ()) for b in section.__bases__)
        }
    )


def main() -> None:
    registry.entry_points = lambda group: {}  # leaves out this machine's plug-ins
    known, problems = catalogue(), []
    for page in (jobs, envs, networks, agents, parts, commands):
        path = FOLDER / f"{page.__name__}.md"
        text = "\n\n".join([NOTICE, *filter(None, page(known))]) + "\n"
        if "--check" not in sys.argv:
            FOLDER.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            problems.append(f"docs/reference/{path.name} is stale. Run: make reference")
    if "--check" in sys.argv:
        problems += [f"{field} needs a docstring under it" for field in undescribed()]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
