"""Writes a filled table as Markdown, LaTeX, CSV and plots."""

from itertools import product
from pathlib import Path

from refgen.files import atomic_file, write_text
from refgen.results.plots import as_bytes
from refgen.results.scores import MISSING, score_name
from refgen.tables.cells import Spread, format_column, format_difference, format_signed
from refgen.tables.markup import LATEX_PACKAGES, csv_table, latex_table, markdown_table, markdown_text
from refgen.tables.plot import table_plot
from refgen.tables.values import Difference, FilledTable, Judgement

_CsvRow = list[str | float | None]


def write_table(filled: FilledTable, folder: Path) -> list[Path]:
    """Write `NAME.md`, `.tex`, `.csv`, `.png` and `.pdf`, and `NAME.claims.csv` if it makes claims.

    Returns:
        The files that were written.
    """
    name = filled.table.name
    texts = {
        folder / f"{name}.md": markdown(filled),
        folder / f"{name}.tex": _latex(filled),
        folder / f"{name}.csv": csv_table(_csv_of_cells(filled)),
    }
    claims_file = folder / f"{name}.claims.csv"
    if filled.judgements:
        texts[claims_file] = csv_table(_csv_of_claims(filled))
    for path, text in texts.items():
        write_text(path, text)
    if not filled.judgements:  # Earlier verdicts would stand beside numbers that they are not from.
        claims_file.unlink(missing_ok=True)

    plot = table_plot(filled)
    plot_files = {kind: folder / f"{name}.{kind}" for kind in ("png", "pdf")}
    for kind, path in plot_files.items():
        with atomic_file(path) as file:
            file.write(as_bytes(plot, kind))
    return [*texts, *plot_files.values()]


def markdown(filled: FilledTable) -> str:
    """Format a table's title, scores, notes and verdicts as Markdown."""
    blocks = [
        f"## {markdown_text(filled.title)}",
        markdown_table(_scores_grid(filled)),
        "\n".join(f"- {markdown_text(note)}" for note in filled.notes),
    ]
    if filled.judgements:
        blocks.append(markdown_table(_claims_grid(filled)))
        blocks.append(_claims_legend(filled))
    return "\n\n".join(blocks) + "\n"


def _latex(filled: FilledTable) -> str:
    caption = " ".join([f"{filled.title}.", *filled.notes, "The best mean of each score is bold."])
    table = latex_table(_scores_grid(filled), caption, text_columns=2, label=filled.table.name)
    return f"{LATEX_PACKAGES}\n{table}\n"


def _scores_grid(filled: FilledTable) -> list[list[str]]:
    table = filled.table
    grid = [["Split", "Model", *map(score_name, table.scores)]]
    for split in table.splits:
        columns = []
        for score in table.scores:
            cells = [filled.cell(row, split, score) for row in table.rows.values()]
            columns.append(format_column(score, cells, Spread.DEVIATION, _published_digits(filled, split, score)))
        for row, *texts in zip(table.rows.values(), *columns, strict=True):
            grid.append([split, row.label, *texts])
    return grid


def _published_digits(filled: FilledTable, split: str, score: str) -> int:
    """Count the decimals of a column's published values, so that 1.700 stays 1.700 beside 1.763."""
    digits = 0
    for row in filled.table.rows:
        value = filled.published.get((row, split, score))
        if value is not None:
            decimals = f"{value:.6f}".rstrip("0").partition(".")[2]
            digits = max(digits, len(decimals))
    return digits


def _claims_grid(filled: FilledTable) -> list[list[str]]:
    splits = filled.table.splits
    grid = [["Claim", "Score", *splits, "Verdict"]]
    for judgement in filled.judgements:
        claim = judgement.claim
        differences = [_format_difference(filled, judgement, judgement.weakest(split)) for split in splits]
        grid.append([claim.says, score_name(claim.score), *differences, judgement.verdict])
    return grid


def _format_difference(filled: FilledTable, judgement: Judgement, difference: Difference) -> str:
    if difference.interval is None:
        return MISSING
    claim = judgement.claim
    text = format_difference(claim.score, difference.interval)

    published = filled.published_difference(difference, claim.score)
    if published is not None:
        published_digits = _published_digits(filled, difference.split, claim.score)
        text += f" ({format_signed(claim.score, published, published_digits)})"
    if len(claim.higher) > 1:
        text += f" for {filled.table.rows[difference.higher].label}"
    if len(claim.than) > 1:
        text += f" against {filled.table.rows[difference.than].label}"
    return text


def _claims_legend(filled: FilledTable) -> str:
    seed_counts = {difference.seeds for judgement in filled.judgements for difference in judgement.differences}
    has_single_seed = 1 in seed_counts
    legend = f"Each difference has its 95% interval over {'images' if has_single_seed else 'images and seeds'}"
    legend += ", and in parentheses the published one." if filled.published else "."
    if has_single_seed:
        legend += " With one seed the interval leaves out the noise of training."
    return f"{legend} A claim about several rows shows its weakest case."


def _csv_of_cells(filled: FilledTable) -> list[_CsvRow]:
    table = filled.table
    seeds = sorted({seed for by_seed in filled.results.values() for seed in by_seed})
    header = ["row", "label", "series", "x", "split", "score", "mean", "sd", "seeds", "published"]
    lines: list[_CsvRow] = [[*header, *(f"seed{seed}" for seed in seeds), "signature", "notes"]]
    notes = " ".join(filled.notes)
    for split, row, score in product(table.splits, table.rows.values(), table.scores):
        cell = filled.cell(row, split, score)
        line: _CsvRow = [row.name, row.label, row.series, row.x, split, score]
        line += [cell.mean, cell.spread, len(cell.values), cell.published]
        line += [cell.values.get(seed) for seed in seeds]
        line += [filled.signature(row, split, score), notes]
        lines.append(line)
    return lines


def _csv_of_claims(filled: FilledTable) -> list[_CsvRow]:
    lines: list[_CsvRow] = [
        ["claim", "score", "higher", "than", "split", "seeds", "difference", "low", "high", "published", "verdict"]
    ]
    for judgement in filled.judgements:
        claim = judgement.claim
        for difference in judgement.differences:
            line: _CsvRow = [claim.says, claim.score, difference.higher, difference.than, difference.split]
            line.append(difference.seeds)
            line += difference.interval or (None, None, None)
            line += [filled.published_difference(difference, claim.score), difference.verdict]
            lines.append(line)
    return lines
