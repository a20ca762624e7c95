"""A comparison's tables and figures."""

import csv
import html
import re
import shutil
import subprocess
from dataclasses import astuple, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from levelfleet import BadInput, Comparison, Estimate, write_comparison
from levelfleet.exporting import tables
from levelfleet.exporting.escaping import for_latex, for_markdown
from levelfleet.jobs.compare.comparison import compare
from tests.helpers import seeded
from tests.runs import HEIST, MAZE, PONG, run, seeds, trained

ODD = r"=1+1 & 50%_{x}^~ \input{no} $|<b>*`[a](b) #--"
RANGES = {"bigfish": (1, 40), "heist": (3.5, 10), "maze": (5, 10)}
STEPS = (100, 200, 300)
SCORES = np.random.default_rng(0).random((2, 2, len(STEPS), 5, len(RANGES)))
"""Normalised, by method, suite, step, seed and game."""


@pytest.fixture(scope="module")
def comparison():
    runs = []
    for (method, name), seed in ((m, s) for m in enumerate(("ppo", ODD)) for s in range(5)):
        for game, (its_name, (low, high)) in enumerate(RANGES.items()):
            returns = {
                (steps, suite): [low + (high - low) * SCORES[method, s, t, seed, game]] * 2
                for t, steps in enumerate(STEPS)
                for s, suite in enumerate(("train", "test"))
            }
            runs.append(trained(name, seed, its_name, returns))
    return compare(runs, "rliable")


def test_curves_and_training_scores_are_rliables(comparison):
    from rliable import library, metrics

    def iqms(scores):
        return np.array([metrics.aggregate_iqm(scores[..., t]) for t in range(len(STEPS))])

    np.random.seed(0)
    curve, profile = comparison.methods[0].iqm_over_steps, comparison.methods[0].profile
    over_steps = {"ppo": SCORES[0, 1].transpose(1, 2, 0)}
    # It draws each step's runs on their own, which changes no pointwise interval.
    values, bands = library.get_interval_estimates(over_steps, iqms, reps=1000)
    assert (curve.xs, curve.values) == (list(STEPS), pytest.approx(values["ppo"]))
    assert np.allclose([curve.lows, curve.highs], bands["ppo"], atol=0.025)
    final = {"ppo": SCORES[0, 1, -1]}
    shares, bands = library.create_performance_profile(final, profile.xs[::10], reps=1000)
    assert profile.values[::10] == pytest.approx(shares["ppo"])
    assert (profile.values[0], profile.values[-1]) == (1, 0)
    ours = np.array([profile.lows[::10], profile.highs[::10]])
    assert np.allclose(ours, bands["ppo"], atol=1.01 / 15) and np.mean(ours == bands["ppo"]) > 0.7
    assert comparison.training[1].iqm.value == pytest.approx(
        metrics.aggregate_iqm(SCORES[1, 0, -1])
    )
    assert (curve.values[-1], curve.lows[-1], curve.highs[-1]) == astuple(comparison.methods[0].iqm)
    assert Comparison.loads(comparison.dumps()) == comparison


def test_a_curve_has_only_the_steps_at_which_every_run_was_scored():
    def scored(seed, *steps):
        return trained("a", seed, "maze", {(each, "test"): [5 + seed, 6] for each in steps})

    (method,) = compare([scored(0, 1, 2, 4), scored(1, 2, 3, 4)]).methods
    assert method.iqm_over_steps.xs == [2, 4]


def test_the_csv_has_every_figure_in_full(comparison, tmp_path):
    with write_comparison(comparison, tmp_path / "table.csv").open() as file:
        rows = {row.pop("game"): row for row in csv.DictReader(file)}
    assert list(rows) == [*comparison.games, "iqm", "mean", "optimality_gap", "seeds"]
    assert float(rows["procgen/maze"]["ppo train"]) == pytest.approx(
        5 + 5 * SCORES[0, 0, -1, :, 2].mean()
    )
    cell = [float(rows["iqm"][f"'{ODD} held-out{end}"]) for end in ("", " low", " high")]
    assert Estimate(*cell) == comparison.methods[1].iqm and rows["seeds"]["ppo train"] == "5"


def cells_of(markdown):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    rows = re.findall("<tr>(.*?)</tr>", page, re.DOTALL)
    return [re.findall("<t[hd][^>]*>(.*?)</t[hd]>", row) for row in rows]


def test_markdown_has_games_by_methods_with_both_splits(comparison):
    header, *rows = cells_of(tables.markdown(comparison))
    assert list(map(html.unescape, header[1:])) == [
        f"{method} {split}" for method in ("ppo", ODD) for split in ("train", "held-out")
    ]
    assert [row[0] for row in rows] == [*RANGES, "IQM", "Mean", "Optimality gap", "Seeds"]
    assert re.sub("</?strong>", "", rows[3][2]) == f"{comparison.methods[0].iqm:.2f}"


def test_the_best_value_is_bold_unless_all_are_equal():
    def bold(*means):
        runs = [run(str(method), 0, [mean]) for method, mean in enumerate(means)]
        rows = cells_of(tables.markdown(compare(runs)))[1:-1]
        return {tuple("<strong>" in cell for cell in row[1:]) for row in rows}

    assert bold(6, 8, 8) == {(False, True, True)} and bold(7, 7.001) == {(False, False)}


@seeded
@given(st.text(" \\`*_[]()|&<>~$#!-:;a1"))
def test_any_name_stays_text_in_markdown(name):
    ((cell, _),) = cells_of(f"| a{for_markdown(name)} b | c |\n|--|--|")
    assert "<" not in cell and html.unescape(cell) == f"a{name} b"


def test_a_score_stands_under_its_own_split_and_a_missing_one_is_a_dash():
    runs = [trained("a", 0, "maze", {(5, "train"): [9, 9], (5, "test"): [6, 6]})]
    runs += [run("b", 0, [7, 7]), *(run(m, 0, [2000, 2001], PONG, held_out=False) for m in "ab")]
    runs[0] = replace(runs[0], training={})
    assert cells_of(tables.markdown(compare(runs)))[1:3] == [
        ["atari/pong", "2000", "-", "2000", "-"],
        ["procgen/maze", "9.00", "6.00", "-", "<strong>7.00</strong>"],
    ]


def test_two_evaluations_of_one_policy_stand_side_by_side():
    same = {"spec": {"policy": "j0123456789"}}
    seen = run("a", 0, [9, 9], MAZE | {"levels": "0-1"}, held_out=False, first=0, **same)
    found = compare([seen, run("a", 0, [6, 6], **same)])
    returns = [m.returns["procgen/maze"].value for m in (*found.training, *found.methods)]
    assert returns == [9, 6] and found.methods[0].seeds == 1


def test_latex_gives_the_reach_of_each_interval():
    found = compare([*seeds("a", [6, 8]), *seeds("b", [-0.001])], "rliable")
    assert r"maze & $\mathbf{7.00}^{+1.00}_{-1.00}$ & $0.00$ \\" in tables.latex(found)
    assert for_latex("a_b\n\\x--λ") == r"a\_b \textbackslash{}x-{}-\ensuremath{\lambda}"


def test_figures_are_drawn_together_or_alone(comparison, tmp_path):
    def words(figure):
        path = write_comparison(comparison, tmp_path / "figure.svg", figure)
        return "".join(ElementTree.parse(path).getroot().itertext())

    both, one = words(None), words("profiles")
    assert ODD in both and "share of runs" in one and "IQM" not in one
    assert "IQM of held-out score" in both and "share of runs" in both


def test_what_cannot_be_drawn_is_refused_and_no_file_is_left(tmp_path):
    raw = [*seeds("a", [6, 8], MAZE | {"mode": "memory"}), *seeds("a", [6, 8], HEIST)]
    for runs, figure, words in [
        (raw[2:], "iqm", "set evaluation.every"),
        (raw[2:], "profile", "did you mean 'profiles'"),
        (raw, None, "no aggregate"),
    ]:
        with pytest.raises(BadInput, match=words):
            write_comparison(compare(runs), tmp_path / "figure.pdf", figure)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="needs LaTeX")
@pytest.mark.parametrize("encoding", ["OT1", "T1"])
def test_latex_compiles_with_any_name(comparison, tmp_path, encoding):
    names = [
        "ppo",
        "[x] é λ 字 😀",
        *("".join(map(chr, range(n, n + 16))) for n in range(0, 1024, 16)),
    ]
    many = [replace(comparison.methods[0], method=name) for name in names]
    write_comparison(comparison, tmp_path / "table.tex")
    write_comparison(comparison, tmp_path / "figures.pdf")
    for number in range(0, len(many), 6):
        part = replace(comparison, methods=many[number : number + 6], training=[], warnings=names)
        write_comparison(part, tmp_path / f"names-{number}.tex")
    inputs = (rf"\noindent\input{{{path.name}}}\newpage" for path in tmp_path.glob("*.tex"))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage[{encoding}]{{fontenc}}\usepackage{{booktabs,graphicx}}"
        rf"\begin{{document}}{''.join(inputs)}\includegraphics[width=9cm]{{figures}}\end{{document}}"
    )
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "errors": "replace"}
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], **options)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], **options).stdout
    assert all(words in text for words in ("=1+1 & 50%", "input", "<b>", "[U+5B57]", "held-out"))
