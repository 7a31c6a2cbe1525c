"""Lays the scored blocks of `refgen table` out as Markdown, LaTeX and CSV."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from refgen.data.protocols import ORIGINAL, protocol_of, references_per_referent
from refgen.results.scores import HUMAN_ACCURACY, MISSING, score_name
from refgen.runs.finding import short_names
from refgen.tables.cells import Cell, Spread, format_column, format_difference, listener_note
from refgen.tables.markup import LATEX_PACKAGES, csv_table, latex_table, markdown_table, markdown_text
from refgen.tables.systems.scoring import WITHOUT_INTERVAL, Block, Scoring

CSV_COLUMNS = (
    *("label", "data", "protocol", "split", "referents", "score", "mean", "sd", "seeds", "low", "high"),
    *("difference", "difference_low", "difference_high", "signatures"),
)

_REMARKS = {
    r"\|(trained|listener trained on):unknown": "Trained on unknown photos",
    r"\|(not held out|listener trained on):\d": "Trained on some of the scored photos, which makes scores too high",
}
"""What a note says of the rows whose signatures match each pattern."""


@dataclass(frozen=True)
class SystemsTable:
    """A scored table, with the choices of its layout.

    Attributes:
        labels: Those of its rows.
        blocks: A group of columns for each split.
        scoring: What the cells are.
        spread: What follows each mean.
        stacked: Whether the blocks stand below each other, as groups of rows.
        title: The first sentence of its caption.
    """

    labels: Sequence[str]
    blocks: Sequence[Block]
    scoring: Scoring
    spread: Spread = Spread.INTERVAL
    stacked: bool = False
    title: str | None = None

    def markdown(self) -> str:
        """Format the table and its notes. A column's heading names its split, since Markdown has one header."""
        grid, groups = self._grid()
        for column, group in enumerate(groups, 1):
            grid[0][column] = f"{group}: {grid[0][column]}"
        parts = [markdown_table(grid), "\n".join(f"- {markdown_text(note)}" for note in self.notes)]
        if self.title:
            parts.insert(0, f"## {markdown_text(self.title)}")
        return "\n\n".join(parts) + "\n"

    def latex(self, name: str) -> str:
        """Format the table with the label `tab:NAME`, and with the notes as its caption."""
        grid, groups = self._grid()
        caption = " ".join([f"{self.title.rstrip('.')}.", *self.notes] if self.title else self.notes)
        return f"{LATEX_PACKAGES}\n{latex_table(grid, caption, 2 if self.stacked else 1, name, groups)}\n"

    def csv(self) -> str:
        """Format a line for each cell, with its numbers unrounded."""
        lines: list[Sequence[str | float | None]] = [CSV_COLUMNS]
        for block in self.blocks:
            lineup = block.lineup
            test = (str(lineup.dataset.path), protocol_of(lineup.dataset), block.name, len(lineup.referents))
            for (label, key), cell in block.cells.items():
                bounds = cell.interval[1:] if cell.interval else (None, None)
                difference = block.differences.get((label, key), (None, None, None))
                numbers = [cell.mean, cell.spread, len(cell.values), *bounds, *difference]
                lines.append([label, *test, key, *numbers, "; ".join(dict.fromkeys(block.signatures[label]))])
        return csv_table(lines)

    @cached_property
    def notes(self) -> list[str]:
        """The sentences that say what the numbers are."""
        tests = [
            f"{heading} has {len(block.lineup.referents):,} referents, with "
            f"{references_per_referent(block.lineup.referents):.1f} references each"
            for heading, block in zip(self._headings, self.blocks, strict=True)
        ]
        datasets = {block.lineup.dataset.path: block.lineup.dataset for block in self.blocks}.values()
        data = "; ".join(f"{dataset.label}, under the protocol {protocol_of(dataset)}" for dataset in datasets)
        notes = [f"Data: {data}. {'; '.join(tests)}.", *self._row_notes(), self._legend()]
        for listener in self.scoring.listeners.values():
            lineups = zip((block.lineup for block in self.blocks), self._headings, strict=True)
            notes.append(listener_note(listener, [(each.dataset, each.referents, name) for each, name in lineups]))
        return notes

    @cached_property
    def _headings(self) -> list[str]:
        """Name each block by its split, and by its data set and protocol where those need saying."""
        paths = list(dict.fromkeys(block.lineup.dataset.path for block in self.blocks))
        names = dict(zip(paths, short_names(paths), strict=True))
        headings = []
        for block in self.blocks:
            dataset = block.lineup.dataset
            heading = f"{names[dataset.path]} {block.name}" if len(paths) > 1 else block.name
            protocol = protocol_of(dataset)
            headings.append(heading if protocol == ORIGINAL else f"{heading} ({protocol})")
        return headings

    def _grid(self) -> tuple[list[list[str]], list[str]]:
        """Build the header and the rows. Blocks that stand side by side also give each column's group."""
        blocks = [self._columns(block) for block in self.blocks]
        if self.stacked:
            grid = [["Split", "System", *(column[0] for column in blocks[0])]]
            for heading, block, columns in zip(self._headings, self.blocks, blocks, strict=True):
                _, *rows = zip(["", *self.labels], *columns, strict=True)
                grid += [[heading, *row] for row in rows if row[0] in block.outputs]
            return grid, []
        columns = [["System", *self.labels], *(column for columns in blocks for column in columns)]
        groups = [heading for heading, columns in zip(self._headings, blocks, strict=True) for _ in columns]
        return [list(row) for row in zip(*columns, strict=True)], groups if len(blocks) > 1 else []

    def _columns(self, block: Block) -> list[list[str]]:
        """Format a block's columns, each as its heading and then its cells."""
        columns = []
        for key in self.scoring.keys:
            cells = [block.cells.get((label, key), Cell({})) for label in self.labels]
            heading = "Accuracy" if key == HUMAN_ACCURACY else score_name(key)
            columns.append([heading, *format_column(key, cells, self.spread)])
            if self.scoring.baseline and key not in WITHOUT_INTERVAL:
                columns.append([f"Δ {heading}", *(self._difference(block, label, key) for label in self.labels)])
        return columns

    def _difference(self, block: Block, label: str, key: str) -> str:
        if label == self.scoring.baseline:
            return ""
        difference = block.differences.get((label, key))
        return format_difference(key, difference) if difference else MISSING

    def _row_notes(self) -> list[str]:
        """Say which rows are means, how they were decoded, and what their signatures warn of."""
        labels_by_remark: dict[str, dict[str, None]] = {}
        for heading, block in zip(self._headings, self.blocks, strict=True):
            for label, outputs in block.outputs.items():
                signatures = "".join(block.signatures[label])
                remarks = [remark for pattern, remark in _REMARKS.items() if re.search(pattern, signatures)]
                if "gold labels" in signatures and block.lineup.dataset.annotations.categories:
                    remarks.insert(0, "Given the objects' gold categories")
                for output in outputs:
                    origin = output.predictions.origin
                    if "decoding" in origin:
                        remarks.append(f"Decoded as {origin['decoding']}")
                    if "@" in origin.get("trained_on", ""):
                        remarks.append(f"Trained on {origin['trained_on'].partition('@')[0]}")
                for remark in remarks:
                    labels_by_remark.setdefault(remark, {})[label] = None
                if len(outputs) > 1:
                    sizes = {len(each.outputs[label]) for each in self.blocks if label in each.outputs}
                    where = "" if len(sizes) == 1 else f" on {heading}"
                    labels_by_remark.setdefault(f"The mean of {len(outputs)} random seeds{where}", {})[label] = None
        separator = "; " if any("," in label for label in self.labels) else ", "
        notes = []
        for remark, labels in labels_by_remark.items():
            is_of_all = len(labels) == len(self.labels) > 1
            notes.append(f"{remark}: {'every row' if is_of_all else separator.join(labels)}.")
        return notes

    def _legend(self) -> str:
        has_groups = any(len(outputs) > 1 for block in self.blocks for outputs in block.outputs.values())
        sentences = []
        if HUMAN_ACCURACY in self.scoring.keys:
            sentences.append("Accuracy is the share of references from which a listener finds the object on its photo.")
        if any(block.group for block in self.blocks):
            sentences.append("A size is the share of the photo that the object's box covers.")
        if self.scoring.baseline:
            sentences.append(f"Δ is the paired difference from {self.scoring.baseline}.")
        if self.spread is Spread.INTERVAL or self.scoring.baseline:
            over = (
                "photos, and over random seeds where a row has several"
                if has_groups
                else "photos, not over random seeds"
            )
            sentences.append(f"Brackets hold a 95% interval over {over}.")
        if self.spread is Spread.DEVIATION and has_groups:
            sentences.append("± is the standard deviation over random seeds.")
        is_pooled = any(len(block.lineup.splits) > 1 for block in self.blocks)
        if is_pooled and HUMAN_ACCURACY not in self.scoring.keys:
            sentences.append("Pooled splits keep their own CIDEr weights.")
        sentences.append("The best mean is bold, which says nothing of significance.")
        return " ".join(sentences)
