"""Table files, verdicts and output, on made-up results."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from refgen import RefgenError
from refgen.config.shipped import shipped
from refgen.metrics.significance import Interval
from refgen.results.scores import format_score
from refgen.tables.cells import format_difference
from refgen.tables.markup import csv_table, latex_table, latex_text, markdown_table
from refgen.tables.output import write_table
from refgen.tables.setting import Setting
from refgen.tables.table import Claim
from refgen.tables.table_file import read_table
from refgen.tables.values import FAILS, HOLDS, NOISE, UNTESTED, FilledTable, Result, judge
from support import needs_real_data
from support.results import human, terse

HOSTILE = r"=1+1 <b>&amp;|$\x{1}_%# [a](b)"


def table_file(tmp_path, **content):
    path = tmp_path / "mine.yaml"
    path.write_text(yaml.safe_dump({"rows": {"mle": {"train": "mle"}}} | content, sort_keys=False))
    return str(path)


def test_the_shipped_tables_have_the_papers_rows_and_values():
    tables = {name: read_table(name) for name in shipped("table")}
    papers = {"table1", "table2", "table3", "figure1", "figure2", "semantic", "matrices", "distances"}
    assert set(tables) == papers | {"diversity", "rates", "table3-tuned", "partial-softmax"}
    for table in (table for table in tables.values() if table.seed_rows):
        assert "MLE continued" in [row.series or row.label for row in table.rows.values()]
    third = tables["table3"]
    assert third.published["refcoco"]["mle", "testB", "cider"] == 1.507
    assert third.published["refcoco+"]["mle-mrt", "testB", "vocabulary"] == 288
    assert third.rows["yu"].recipe is None and "other references" in third.rows["yu"].note
    assert tables["semantic"].published["any"]["slr-partial-softmax", "testA", "cider"] == 1.085
    assert sum(row.recipe == "word-distance" for row in tables["distances"].rows.values()) == 12
    # The paper repeats rows between its tables, which checks the copying.
    seen = {}
    for table in tables.values():
        for data, values in table.published.items():
            assert all(seen.setdefault((data, *key), value) == value for key, value in values.items())


def test_partial_softmax_shares_the_runs_and_the_claim_of_semantic():
    whole, pair = read_table("semantic"), read_table("partial-softmax")

    assert pair.rows == {name: whole.rows[name] for name in ("slr", "slr-partial-softmax")}
    assert pair.decoding == whole.decoding
    assert [(claim.higher, claim.than) for claim in pair.claims] == [(["slr-partial-softmax"], ["slr"])]


def test_each_tuned_row_is_a_row_of_rates_and_shares_its_runs():
    tried = read_table("rates").rows
    for row in (row for row in read_table("table3-tuned").rows.values() if row.seed_row):
        own = tried[row.folder or row.name]
        assert (own.series, own.recipe, own.overrides_for) == (row.label, row.recipe, row.overrides_for)
        assert own.overrides == row.overrides and float(own.overrides["optimizer.lr"]) == own.x


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"row": {}}, "'row' is not one of .* Did you mean rows"),
        ({"rows": {"a": {"train": "mle", "folder": "../up"}}}, "'folder' is '../up'"),
        ({"rows": {"a": {"train": "mle"}, "b": {"train": "mle", "folder": "a"}}}, "rows.b has the folder of the row a"),
        ({"rows": {}}, "no row to train"),
        ({"rows": ["mle"]}, "rows is .* named fields"),
        ({"rows": {"../up": {"train": "mle"}}}, "cannot name a row"),
        ({"rows": {"a": {"train": "mrt", "from": "a"}}}, "rows.a: 'from' is 'a'.* stands above"),
        ({"rows": {"a": {"train": "mle '"}}}, "quotes are closed"),
        ({"rows": {"a": {"train": "mle", "x": "big"}}}, "'x' is 'big'.* a number"),
        ({"rows": {"a": {"train": "mle", "x": 1}}}, "needs both"),
        ({"rows": {"a": {"train": "mle", "x": 1}}, "x": "k", "splits": ["testA"]}, "done on validation"),
        ({"rows": {"a": {"train": "mle", "flags_for": {"mine": "--seed 1"}}}}, "flags_for has 'mine'"),
        (
            {"rows": {"a": {"train": "mle", "series": "MRT"}, "b": {"train": "mle", "series": "Mrt."}}},
            "rows.b: the series 'Mrt.' is 'MRT' above",
        ),
        ({"claims": [{"says": "x", "score": "cider", "higher": "mle", "than": "mle", "data": "a"}]}, "'data' is 'a'"),
        ({"scores": ["spice"]}, "'scores' is .* among cider"),
        ({"published": {"any": {"mle": [1, 2]}}}, "a number or null for each of cider"),
        ({"published": {"any": {"other": [1]}}}, "'other' is not one of mle"),
        ({"claims": [{"says": "x", "score": "ttr", "higher": "mle", "than": "mle"}]}, "has an interval"),
        ({"claims": [{"says": "x", "score": "cider", "higher": "mle", "than": "no"}]}, r"claims\[0\]: 'than'"),
    ],
)
def test_a_mistake_in_a_table_file_is_named(tmp_path, content, message):
    with pytest.raises(RefgenError, match=rf"mine\.yaml.*{message}"):
        read_table(table_file(tmp_path, **content))


def test_a_repeated_row_is_refused_and_a_rate_is_a_number(tmp_path):
    path = tmp_path / "rates.yaml"
    path.write_text("x: rate\nrows:\n  a: {train: mle, x: 1e-4, series: A}\n  b: {train: mle, x: 2, series: A+}\n")
    assert [row.x for row in read_table(str(path)).rows.values()] == [1e-4, 2]
    path.write_text(path.read_text().replace("  b:", "  a:"))
    with pytest.raises(RefgenError, match=r"line 4 \('a' is given twice"):
        read_table(str(path))


def test_verdicts_follow_the_intervals(toy):
    def results(split, *speakers):
        return {seed: Result({}, {r.ref_id: say(r) for r in toy.split(split)}) for seed, say in enumerate(speakers)}

    splits = ["testA", "testB"]
    speakers = {"good": [human] * 2, "bad": [terse] * 2, "twin": [human] * 2, "lucky": [human, terse]}
    found = {(row, split): results(split, *own) for row, own in speakers.items() for split in splits}
    found |= {("uneven", "testA"): results("testA", human), ("uneven", "testB"): results("testB", terse)}
    expected = {
        ("good", ("bad",)): HOLDS,
        ("bad", ("good",)): FAILS,
        ("good", ("twin",)): NOISE,
        ("good", ("bad", "twin")): NOISE,
        ("bad", ("lucky", "good")): FAILS,
        ("lucky", ("bad",)): NOISE,  # clear over images, and not over seeds
        ("good", ("bad", "absent")): UNTESTED,
        ("uneven", ("bad",)): f"testA: {HOLDS}; testB: {NOISE}",
    }
    claims = [Claim("", "asl", [higher], list(than), None) for higher, than in expected]
    assert [judgement.verdict for judgement in judge(claims, splits, found, toy, None)] == list(expected.values())


def test_a_bound_that_excludes_0_is_not_printed_as_0():
    assert [format_score("vocabulary", value, signed=True) for value in (0.12, -0.3, 6.2)] == ["+0.1", "-0.3", "+6"]
    assert [format_score("cider", value, signed=True) for value in (4e-5, -0.0, 0.0234)] == [
        "+0.00004",
        "+0.000",
        "+0.023",
    ]


def test_a_cell_from_fewer_seeds_is_noted_and_old_verdicts_go(tmp_path):
    table = read_table(table_file(tmp_path, scores=["cider", "meteor", "ttr"]))
    runs = {
        seed: Result({"cider": 1.0, "meteor": meteor, "ttr": None, "signature": "s"}, {})
        for seed, meteor in enumerate((0.2, 0.3, None))
    }
    filled = FilledTable(table, "", {("mle", "val"): runs}, {}, [], [])
    assert filled.gaps() == ["mle: METEOR on val is from 2 of its 3 seeds."]
    (tmp_path / "mine.claims.csv").write_text("from before its claims were removed")
    write_table(filled, tmp_path)
    assert not (tmp_path / "mine.claims.csv").exists()


@pytest.fixture
def written(tmp_path):
    rows = {"mle": {"train": "mle", "label": HOSTILE}, "theirs": {"label": "[_Theirs]"}}
    table = read_table(table_file(tmp_path, rows=rows, published={"any": {"mle": [0.5], "theirs": [0.25]}}))
    results = {("mle", "val"): {seed: Result({"cider": seed + 1.0, "signature": "s"}, {}) for seed in range(3)}}
    filled = FilledTable(table, HOSTILE, results, table.published["any"], [], [HOSTILE, "α = 2 × 1"])
    return {path.suffix: path for path in write_table(filled, tmp_path / "out")}


def test_every_format_holds_the_mean_the_spread_and_the_published_value(written):
    assert "| 2.000 ± 1.000 (0.50) |" in written[".md"].read_text()
    assert "| n/a (0.25) |" in written[".md"].read_text()
    assert r"& 2.000 \ensuremath{\pm} 1.000 (0.50) \\" in written[".tex"].read_text()
    ours, theirs = csv.DictReader(io.StringIO(written[".csv"].read_text()))
    assert [ours[key] for key in ("mean", "sd", "seeds", "published", "seed2")] == ["2.0", "1.0", "3", "0.5", "3.0"]
    assert (ours["label"], theirs["mean"]) == (f"'{HOSTILE}", "")
    assert written[".png"].read_bytes().startswith(b"\x89PNG") and written[".pdf"].read_bytes().startswith(b"%PDF")


def filled_with(table, value):
    results = {
        (name, split): {0: Result(dict.fromkeys(table.scores, value(place)) | {"signature": "s"}, {})}
        for place, name in enumerate(table.rows)
        for split in table.splits
    }
    return FilledTable(table, table.title, results, next(iter(table.published.values()), {}), [], table.notes)


@pytest.fixture
def with_maths(tmp_path):
    labels = ["MRT, $\\alpha = 10^{-2}$", "τ and Ω ≥ β", "from $5 to $6", "$\\input{secret}$"]
    rows = {f"row{place}": {"train": "mle", "label": label} for place, label in enumerate(labels)}
    table = read_table(table_file(tmp_path, rows=rows, scores=["cider", "asl", "duplicate_rate"]))
    return {path.suffix: path for path in write_table(filled_with(table, float), tmp_path / "maths")}


def test_maths_is_kept_and_the_best_value_is_bold(with_maths):
    latex, markdown = with_maths[".tex"].read_text(), with_maths[".md"].read_text()
    assert r"MRT, $\alpha = 10^{-2}$ & 0.000 & 0.00 & \textbf{0.000} \\" in latex
    assert r"\${\textbackslash}input\{secret\}\$ & \textbf{3.000} & 3.00 & 3.000 \\" in latex
    assert r"from \$5 to \$6" in latex and r"\label{tab:mine}" in latex
    assert r"| MRT, $\alpha = 10^{-2}$ | 0.000 | 0.00 | **0.000** |" in markdown


def test_a_cell_that_looks_like_a_number_stays_as_it_is_written():
    grid = [["1e5", "b"], ["007", ""], ["1.50", "True"]]
    assert markdown_table(grid) == "| 1e5 | b |\n|---|---|\n| 007 |  |\n| 1.50 | True |"


@pytest.mark.system
@pytest.mark.skipif(
    not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="needs pdflatex and pdftotext"
)
def test_the_latex_of_every_table_compiles_and_prints_its_text(written, with_maths, tmp_path):
    files = [written[".tex"], with_maths[".tex"]]
    awkward = ["[a] *b", "*a", "ΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩ", "αβγδεζηθικλμνξοπρςστυφχψωϵϕ", "≤≥≈≠→←∞·±×µ−é", "--flag ^~"]
    files.append(tmp_path / "awkward.tex")
    files[-1].write_text(latex_table([[text] for text in awkward], " ".join(awkward), 1, HOSTILE))
    for name in shipped("table"):
        files += [own for own in write_table(filled_with(read_table(name), float), tmp_path) if own.suffix == ".tex"]
    body = "\\clearpage\n".join(file.read_text() for file in files)
    preamble = r"\documentclass{article}\usepackage{amsmath,amssymb,booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    in_order = ["pdftotext", "-raw", "paper.pdf", "-"]
    printed = subprocess.run(in_order, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert r"=1+1 <b>&amp;|$\x{1}" in printed.stdout
    assert "[a] *b" in printed.stdout and "--flag" in printed.stdout
    assert "τ" in printed.stdout and f"Table {len(files)}:" in printed.stdout


@given(
    st.text(st.sampled_from(list("\\{}$&#^_%~<>|[]()*`=+-@\t\r\n\",' ab")), max_size=12).filter(
        lambda text: text.count("$") < 2
    )
)
def test_any_text_stays_text(text):
    unescaped = re.sub(r"\{\\text[a-z]+\}|\\ensuremath\{[<>]\}|\\[&%$#_{}]|\{[\[*]?\}", "", latex_text(text))
    assert not set(unescaped) & set("\\{}$&#^_%~[\n")

    header, _, row = markdown_table([["a"], [text]]).split("\n")
    assert header == "| a |"
    assert re.sub(r"\\(.)", r"\1", row[2:-2]) == " ".join(text.split())
    assert not re.search(r"[|<>*`&]|\]\(", re.sub(r"\\.", "", row[2:-2]))

    [[cell, number]] = csv.reader(io.StringIO(csv_table([[text, -1.5]]), newline=""))
    assert cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@")) and number == "-1.5"


def test_other_data_and_backbones_are_stated(toy):
    table = read_table("table3")
    data, backbone = Setting(table, toy, "labels").differences()
    assert "toy (toy scenes)" in data and data.endswith("not RefCOCO.")
    assert "resnet152.tv_in1k" in backbone and "no pixels" in backbone
    subset = Setting(table, replace(toy, name="RefCOCOplus-subset"), "resnet152.tv_in1k")
    assert subset.data == "refcoco+"
    assert [note[-13:] for note in subset.differences()] == ["not RefCOCO+."]
    assert Setting(table, replace(toy, name="refcoco", toy=False), "resnet152.tv_in1k").differences()


def test_values_published_on_other_data_are_marked_without_a_list_of_data(toy, tmp_path):
    table = read_table(table_file(tmp_path, published={"refcoco+": {"mle": [0.7]}}))
    (note,) = Setting(table, replace(toy, name="refcoco", toy=False), "thumbnail").differences()
    assert note.endswith("not RefCOCO+.")


@needs_real_data
@pytest.mark.system
def test_the_papers_data_is_known_by_its_content(refcoco):
    setting = Setting(read_table("table3"), replace(refcoco, name="refcoco+ in name only"), "resnet152.tv_in1k")
    assert (setting.data, setting.differences()) == ("refcoco", [])


def test_a_negative_difference_has_a_minus_sign():
    assert format_difference("cider", Interval(-0.05, -0.125, 0.025)) == "−0.050 [−0.125, +0.025]"
