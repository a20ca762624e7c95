"""The kinds of value that fields take, and how a refusal is worded."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from difflib import get_close_matches
from functools import cache, partial
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from levelfleet.code.names import is_code_name
from levelfleet.code.running import refuse_misspelt
from levelfleet.core.errors import MissingLibrary, SpecError, explain_missing_libraries
from levelfleet.core.levels import LevelSet

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?([kmbg]?)", re.ASCII)
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# What other libraries call our fields and values.
_FOREIGN_NAMES = {
    "agent": "algorithm",
    "algo": "algorithm",
    "clip_coef": "clip_range",
    "discount": "gamma",
    "distribution_mode": "mode",
    "ent_coef": "entropy",
    "env_name": "id",
    "game": "id",
    "gpu": "cuda",
    "lambda": "gae_lambda",
    "lr": "learning_rate",
    "n_steps": "rollout",
    "num_levels": "levels",
    "num_steps": "rollout",
    "start_level": "levels",
    "total_timesteps": "steps",
    "vf_coef": "value_coef",
}
_SECTION_OF = {"wrappers": "env", "losses": "algorithm", "bonuses": "algorithm"}


def our_name_for(word: str) -> str:
    return _FOREIGN_NAMES.get(word, word)


def suggest(word: str, known: Collection[str]) -> str:
    if (meant := _FOREIGN_NAMES.get(word)) in known:
        return f"did you mean {meant!r}?"
    if close := get_close_matches(word[:100], known, n=1):
        return f"did you mean {close[0]!r}?"
    names = [name for name in known if name != "probed"]
    return f"choose from {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"


def choose(value: Any, known: Collection[str], what: str = "value") -> str:
    word = str(value).strip().lower()
    if word not in known:
        raise ValueError(f"unknown {what} {str(value)[:60]!r}; {suggest(word, known)}")
    return word


def choose_built_in(value: Any, known: Collection[str], what: str) -> str:
    """Where users' own code could have stood too."""
    try:
        return choose(value, known, what)
    except ValueError as error:
        refuse_misspelt(value)
        advice = "" if str(error).endswith("?") else "; or name your own as module:name"
        raise ValueError(f"{error}{advice}") from None


def unknown_key(key: str, known: Collection[str]) -> str:
    if is_code_name(key) and "name" in known:
        also = "; a loss goes under losses" * ("losses" in known)
        return f'unknown key; write name: "{key[:60]}", with its options beside it{also}'
    if key == "search" and "tuned_by" in known:
        return "unknown key; it needs kind: tune"
    if (section := _SECTION_OF.get(key)) in known:
        return f"unknown key; it goes under {section}"
    if not (hint := suggest(key, known)).endswith("?") and {"id", "options"} <= {*known}:
        hint += "; the env's own arguments go under options"
    return f"unknown key; {hint}"


def one_of(*known: str) -> BeforeValidator:
    return BeforeValidator(partial(choose, known=known), json_schema_input_type=Literal[known])


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def flag(value: Any) -> bool | None:
    """None for a value that is no flag."""
    return _FLAGS.get(str(value).strip().lower())


def switched(value: Any) -> Any:
    """A flag stands for a section with its defaults, or for none."""
    return value if (is_on := flag(value)) is None else {} if is_on else None


def _decimal(value: Any) -> Decimal:
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}", text):  # one comma could be a decimal mark
        text = text.replace(",", "")
    if len(text) > 60 or not (match := _NUMBER.fullmatch(text)):
        raise ValueError(
            f"{str(value)[:60]!r} is not a finite number; write it like 0.5, 5e-4, 25_000 or 25M"
        )
    return Decimal(match[1]) * _MULTIPLIERS[match[2]]


def whole_number(value: Any) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text := str(value).strip()):
        raise ValueError(f"{text} could be {text[:-4]} or {text[:-4]}_000; write one of those")
    number = _decimal(value)
    if number != number.to_integral_value():
        raise ValueError(f"{value} is not a whole number")
    return int(number)


def real_number(value: Any) -> float:
    number = float(_decimal(value))
    if abs(number) > 1e30:  # torch refuses a constant that float32 cannot hold
        raise ValueError(f"{value} is too large")
    return number


def seconds(value: Any) -> float:
    """A time. Here `5m` is five minutes, not five million."""
    number, unit = str(value).strip().lower(), 1
    if match := re.fullmatch(r"([\d._]+) ?(s|sec|m|min|h)", number):
        number, unit = match[1], {"s": 1, "m": 60, "h": 3600}[match[2][0]]
    return real_number(number) * unit


def or_auto(read: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: None if value is None or str(value).lower() == "auto" else read(value)
    )


Whole = Annotated[int, BeforeValidator(whole_number)]
Real = Annotated[float, BeforeValidator(real_number)]
Steps = Annotated[Whole, Field(ge=1, le=10**15)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(seconds), Field(gt=0)]
Levels = Annotated[LevelSet, PlainValidator(LevelSet.parse), PlainSerializer(str)]


class FieldProblem(ValueError):
    """Raised by a check on a whole section, to put the blame on one of its fields."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Section(BaseModel):
    """A part of a spec: frozen, and strict about its keys."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """By field, the docstring under it, or else the one that it has in a base class."""
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Section)]
        found = {name: text for base in bases for name, text in _docstrings(base).items()}
        return {n: f.description or found.get(n, "") for n, f in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        cls.refuse_unknown_keys(data)
        return data

    @classmethod
    def refuse_unknown_keys(cls, data: Any) -> None:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise FieldProblem(key[:60], unknown_key(key, cls.model_fields))


@cache
def _docstrings(section: type) -> dict[str, str]:
    """Read on demand: pydantic's `use_attribute_docstrings` adds 0.2 s to every process."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0]
    except (OSError, TypeError, SyntaxError):  # it has no source, as in a notebook
        return {}
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


SectionT = TypeVar("SectionT", bound=Section)


def check(section: type[SectionT], data: Any, path: str = "") -> SectionT:
    """Validates one section, and words each problem as `field: what is wrong`."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        raise SpecError("\n".join(_word(p, path) for p in error.errors()[:10])) from None


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Words a problem found outside a section's own checks in the same way."""
    try:
        with explain_missing_libraries():
            yield
    except (ValueError, MissingLibrary) as error:
        raise SpecError(f"{getattr(error, 'field', field)}: {error}") from None


def _word(problem: Mapping[str, Any], path: str) -> str:
    cause = problem.get("ctx", {}).get("error")
    parts = (path, *problem["loc"], getattr(cause, "field", ""))
    if cause is not None:
        message = str(cause)
    elif problem["type"] == "missing":
        message = "this field is required"
    elif problem["type"] == "model_type":
        message = f"must be a mapping of fields, not {str(problem['input'])[:60]!r}"
    else:
        message = problem["msg"].replace("Input should", "must")
        message += f", not {str(problem['input'])[:60]}"
    return f"{'.'.join(str(part) for part in parts if part != '')}: {message}"


@contextmanager
def blame_job(key: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        lines = str(error).splitlines()
        raise SpecError("\n".join(f"jobs.{key}.{line}" for line in lines)) from None
