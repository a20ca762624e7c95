"""Fills the templates. Whatever goes into one is escaped."""

import time
from datetime import timedelta
from typing import Any

import jinja2

from levelfleet.web.plot import Plot

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("levelfleet.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals |= {"Plot": Plot, "zip": zip}
_ENVIRONMENT.filters |= {
    "count": lambda value: f"{value:,.0f}",
    "score": lambda value: "" if value is None else f"{value:.2f}",
    "percent": lambda value: f"{value:.0%}",
    "duration": lambda seconds: str(timedelta(seconds=min(round(seconds), 10**12))),
    "moment": lambda when: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(when)),
}


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
