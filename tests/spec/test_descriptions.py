"""The docstring under a field describes it in the catalogue, `levelfleet list` and the schema."""

import json

from typer.testing import CliRunner

from levelfleet import catalogue, spec_schema
from levelfleet.cli import app
from levelfleet.spec.values import Section, Whole


class Base(Section):
    size: Whole = 1
    """How large
    it is."""
    count: Whole = 1
    """How many."""


class Larger(Base):
    size: Whole = 2
    count: Whole = 2
    """How many pairs."""


def test_a_field_that_only_changes_its_default_keeps_its_description():
    assert Larger.descriptions() == {"size": "How large it is.", "count": "How many pairs."}


def test_a_class_without_source_works():
    names = {"Base": Base, "__name__": "__main__"}
    exec('class Typed(Base):\n    size: int = 3\n    own: int = 4\n    "Lost."', names)
    assert names["Typed"]().own == 4
    assert names["Typed"].descriptions()["size"] == "How large it is."


def test_the_catalogue_the_list_and_the_schema_show_the_same_description():
    (evaluate,) = (entry for entry in catalogue()["jobs"] if entry.name == "evaluate")
    description = evaluate.descriptions["cross"]
    assert description and evaluate.options["cross"] is False
    listed = " ".join(CliRunner().invoke(app, ["list", "evaluate"]).stdout.split())
    assert f"cross=false {description}" in listed
    assert json.dumps(description) in json.dumps(spec_schema())
