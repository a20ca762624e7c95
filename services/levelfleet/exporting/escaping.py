"""Keeps users' text as text in LaTeX, Markdown and spreadsheets."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

_LATEX = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    # Braces keep these from being read as an option of \\.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
}  # fmt: skip
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_LATEX |= {
    unicodedata.lookup(
        f"greek {'small' if name.islower() else 'capital'} letter {name.replace('mbda', 'mda')}"
    ): rf"\ensuremath{{\{name}}}"
    for name in _GREEK.split()
}
_IN_EVERY_ENGINE = re.compile("[ -~À-Ïñ-ýÑ-Ýß-ïĀ-ăĆ-ďĒ-ėĚ-ĥŁ-ňŌ-ťŨ-űŴ-ž±²³µ°·\u2013\u2014]")


def for_latex(text: str) -> str:
    """pdfLaTeX shows the code point of a character that only XeLaTeX and LuaLaTeX can set."""

    def escape(character: str) -> str:
        if character in _LATEX or _IN_EVERY_ENGINE.match(character):
            return _LATEX.get(character, character)
        return rf"{{\ifdefined\Umathcode {character}\else[U+{ord(character):04X}]\fi}}"

    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(map(escape, _one_line(text))))


def for_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", _one_line(text))
    return re.sub("[&<>~$]", lambda found: f"&#{ord(found[0])};", text)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(_for_spreadsheets, row) for row in rows)
    return text.getvalue()


def _for_spreadsheets(cell: object) -> object:
    """They would run text that begins as a formula does."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in unicodedata.normalize("NFC", text))
