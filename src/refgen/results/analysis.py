"""Error analysis: rates of errors beside those of the references, and CIDEr for groups of referents, with intervals."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from refgen.data.readers.fields import category_name
from refgen.data.records import UNKNOWN_SIZE, Referent
from refgen.metrics.cider import cider_of_pairs
from refgen.metrics.error_rules import ERRORS, flag_errors
from refgen.metrics.shares import Share
from refgen.metrics.significance import Interval, Resamples
from refgen.metrics.tokenisers import tokeniser_of
from refgen.results.sizes import SIZE_GROUPS, size_group
from refgen.results.systems import MODEL_REFERENCES, REFERENCES, Lineup

_RESAMPLES = 2000
FEWEST_IMAGES = 10
"""A group of referents on fewer images gets no interval."""

_CATEGORIES_SHOWN = 8
_OTHER_CATEGORIES = "all others"
_DISTRACTOR_GROUPS = ("0", "1", "2", "3", "4 or more")

_COLUMNS_AFTER_MEAN = ("low", "high", "difference", "difference_low", "difference_high")


class _Grouping(NamedTuple):
    """One way to group referents: each referent's group, or None if it is unknown, and the order of the groups."""

    groups: list[str | None]
    order: tuple[str, ...]


class _GroupMeans(NamedTuple):
    """The size of a group, and its `[1 + resamples, systems]` mean scores, first as observed."""

    referents: int
    images: int
    means: np.ndarray


class Analysis:
    """Computes the errors and group scores of a lineup's systems.

    Attributes:
        references: The name under which the references stand among the systems.
    """

    def __init__(self, lineup: Lineup) -> None:
        self.references = MODEL_REFERENCES if lineup.is_model_labelled else REFERENCES
        self._lineup = lineup
        self._referents = lineup.referents
        self._annotations = lineup.dataset.annotations
        self._expressions = {system.name: lineup.expressions(system) for system in lineup.systems}

    @cached_property
    def errors(self) -> pd.DataFrame:
        """A row for each system and `ref_id`, with its expression and flags. The first references come last."""
        first_references = [referent.references[0] for referent in self._referents]
        index = pd.Index([referent.ref_id for referent in self._referents], name="ref_id")
        frames = {}
        for name, expressions in {**self._expressions, self.references: first_references}.items():
            flags = flag_errors(self._annotations, self._referents, expressions)
            frames[name] = pd.DataFrame(flags, index).assign(expression=expressions)
        return pd.concat(frames, names=["run"])[["expression", *ERRORS]]

    @cached_property
    def ciders(self) -> dict[str, np.ndarray]:
        """Each system's `[referents]` CIDEr scores under the data set's protocol, by its name."""
        tokenise = tokeniser_of(self._lineup.dataset)
        pairs = {name: tokenise(self._referents, expressions) for name, expressions in self._expressions.items()}
        return {name: cider_of_pairs(self._referents, pairs[name]) for name in pairs}

    def error_rates(self, baseline: int = 0) -> pd.DataFrame:
        """Return a row for each system and error, with its count, and its share of all expressions.

        An error that the data cannot show, for lack of categories or of the photos' sizes, has no row.

        Args:
            baseline: The index of the system that differences are from.
        """
        names = [*self._expressions, self.references]
        images = self._resamples.images
        rows = []
        for error in self._detectable_errors():
            flags = {name: self.errors[error].loc[name].to_numpy(bool) for name in names}
            shares = {name: Share(flags[name], self._resamples.image_of) for name in names}
            for name, share in shares.items():
                difference = Interval(0, 0, 0) if name == names[baseline] else share.minus(shares[names[baseline]])
                columns = _columns("rate", share.interval, difference, images)
                rows.append({"run": name, "error": error, "count": int(flags[name].sum()), **columns})
        return pd.DataFrame(rows).set_index(["run", "error"])

    def breakdown(self, baseline: int = 0) -> pd.DataFrame:
        """Return a row for each group of referents and system, with its CIDEr under the whole split's word weights.

        Args:
            baseline: The index of the system that differences are from.
        """
        rows = []
        for (by, group), (referents, images, means) in self._group_means.items():
            for name, system_means in zip(self.ciders, means.T, strict=True):
                # Rounding keeps the order of a sum from turning a tie into a difference.
                differences = (system_means - means[:, baseline]).round(12)
                columns = _columns("cider", _percentiles(system_means), _percentiles(differences), images)
                rows.append({"by": by, "group": group, "run": name, "referents": referents, **columns})
        index = ["by", "group", "run"]
        return pd.DataFrame(rows, columns=[*index, "referents", "cider", *_COLUMNS_AFTER_MEAN]).set_index(index)

    @cached_property
    def _resamples(self) -> Resamples:
        return Resamples([referent.image_id for referent in self._referents], _RESAMPLES)

    def _detectable_errors(self) -> list[str]:
        sizes = {self._annotations.photos[referent.image_id].size for referent in self._referents}
        undetectable = set()
        if not self._annotations.categories:
            undetectable.add("wrong_noun")
        if sizes == {UNKNOWN_SIZE}:
            undetectable.update(["wrong_side", "wrong_height"])
        return [error for error in ERRORS if error not in undetectable]

    @cached_property
    def _group_means(self) -> dict[tuple[str, str], _GroupMeans]:
        """The resampled CIDEr of each group that has referents, by the grouping's name and the group's."""
        groups = {}
        for by, grouping in self._groupings().items():
            for group in grouping.order:
                in_group = np.array([label == group for label in grouping.groups])
                if in_group.any():
                    groups[by, group] = self._means(in_group)
        return groups

    def _means(self, chosen: np.ndarray) -> _GroupMeans:
        """Average each system's CIDEr over the referents at which the `[referents]` mask `chosen` is true."""
        chosen_ciders = [ciders * chosen for ciders in self.ciders.values()]
        totals = self._resamples.totals(np.column_stack([chosen, *chosen_ciders]))
        totals = totals[totals[:, 0] > 0]  # A resample may hold none of the chosen referents.
        images = len(np.unique(self._resamples.image_of[chosen]))
        return _GroupMeans(int(chosen.sum()), images, totals[:, 1:] / totals[:, :1])

    def _groupings(self) -> dict[str, _Grouping]:
        categories = [self._category(referent) for referent in self._referents]
        distractor_groups: list[str | None] = [self._distractor_group(referent) for referent in self._referents]
        size_groups = [size_group(self._annotations, referent) for referent in self._referents]
        return {
            "kind": _group_by_kind(categories),
            "distractors of its category": _Grouping(distractor_groups, _DISTRACTOR_GROUPS),
            "share of the photo": _Grouping(size_groups, SIZE_GROUPS),
            "category": _group_by_category(categories),
        }

    def _category(self, referent: Referent) -> str | None:
        category_id = self._annotations.regions[referent.object_id].category_id
        return None if category_id is None else self._annotations.categories.get(category_id)

    def _distractor_group(self, referent: Referent) -> str:
        category_id = self._annotations.regions[referent.object_id].category_id
        regions = self._annotations.regions_by_image[referent.image_id]
        distractors = sum(region.category_id == category_id for region in regions) - 1
        return _DISTRACTOR_GROUPS[min(distractors, len(_DISTRACTOR_GROUPS) - 1)]


def _percentiles(values: np.ndarray) -> Interval:
    """Turn `[1 + resamples]` values, of which the first is the observed one, into an interval."""
    low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
    return Interval(float(values[0]), low, high)


def _columns(name: str, mean: Interval, difference: Interval, images: int) -> dict[str, float]:
    """Fill the column `name` and the `_COLUMNS_AFTER_MEAN`, for a figure that rests on a number of `images`."""
    if images < FEWEST_IMAGES:
        mean = Interval(mean.value, np.nan, np.nan)
        difference = Interval(difference.value, np.nan, np.nan)
    return dict(zip((name, *_COLUMNS_AFTER_MEAN), (*mean, *difference), strict=True))


def _group_by_kind(categories: list[str | None]) -> _Grouping:
    """Tell people from objects. Where there are no people, there are no groups."""
    kinds: list[str | None] = []
    for category in categories:
        if not category:
            kinds.append(None)
        else:
            kinds.append("person" if category_name(category) == "person" else "object")
    return _Grouping(kinds, ("person", "object") if "person" in kinds else ())


def _group_by_category(categories: list[str | None]) -> _Grouping:
    """Give the commonest categories a group each, and the rest one together."""
    counts = Counter(category for category in categories if category)
    commonest = [category for category, _ in counts.most_common(_CATEGORIES_SHOWN)]
    groups = [category if category is None or category in commonest else _OTHER_CATEGORIES for category in categories]
    return _Grouping(groups, (*commonest, _OTHER_CATEGORIES))
