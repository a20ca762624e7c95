"""Fills the templates. Whatever goes into one is escaped."""

from typing import Any

import jinja2

from levelfleet.core.formats.trials import ranked, value_text
from levelfleet.core.times import duration, moment
from levelfleet.store.home import resume_command
from levelfleet.web.plot import Plot

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("levelfleet.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals |= {"Plot": Plot, "zip": zip, "resume_command": resume_command}
_ENVIRONMENT.filters |= {
    "count": lambda value: f"{value:,.0f}",
    "score": lambda value: "" if value is None else f"{value:.2f}",
    "ranked": ranked,
    "value": value_text,
    "percent": lambda value: f"{value:.0%}",
    "duration": duration,
    "moment": moment,
}


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
