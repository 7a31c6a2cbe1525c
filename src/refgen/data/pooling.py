"""Reads a list of splits, and divides predictions among splits or pools them again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from refgen.data.dataset import Dataset
from refgen.data.records import Predictions, split_order

PHOTOS_SEPARATOR = ","
"""Stands between the digests of several splits' photos, which come in `split_order`."""

_PHOTOS = "photos"
_TRAINED_PHOTOS = "trained_photos"
_OF_ONE_SPLIT = (_PHOTOS, _TRAINED_PHOTOS)
"""The keys of an origin that differ by split. Pooled predictions keep them as `photos@val`, too."""
_SIGNED = ("decoding", "backbone")
"""If the splits differ in these keys, pooled predictions name every value."""


def split_names(dataset: Dataset, text: str) -> list[str]:
    """Read the value of `--split`, such as `testA,testB`, into `split_order`. An unknown split is refused."""
    if text in dataset.splits:
        return [text]
    names = {name.strip() for name in text.split(",") if name.strip()} or {text}
    in_order = sorted(names, key=split_order)
    for name in in_order:
        dataset.split(name)
    return in_order


def pool(parts: Mapping[str, Predictions]) -> Predictions:
    """Join one system's matched predictions for several splits. `parts` holds them by the split's name."""
    splits = sorted(parts, key=split_order)
    first = parts[splits[0]]
    if len(splits) == 1:
        return first
    expressions: dict[int, str] = {}
    origins = [parts[split].origin for split in splits]
    origin = {key: value for each in origins[::-1] for key, value in each.items() if key not in _OF_ONE_SPLIT}
    for key in origin.keys() & _SIGNED:
        origin[key] = "+".join(dict.fromkeys(each.get(key, "unknown") for each in origins))
    for split in splits:
        part = parts[split]
        expressions |= part.expressions
        origin |= {f"{key}@{split}": part.origin[key] for key in _OF_ONE_SPLIT if key in part.origin}
    return Predictions(dict(sorted(expressions.items())), origin_on(origin, splits), matched=True)


def by_split(predictions: Predictions, dataset: Dataset) -> dict[str, Predictions]:
    """Divide matched predictions among the splits that they hold."""
    divided = {}
    for split, referents in dataset.splits.items():
        ref_ids = [referent.ref_id for referent in referents if referent.ref_id in predictions.expressions]
        if ref_ids:
            expressions = {ref_id: predictions.expressions[ref_id] for ref_id in ref_ids}
            origin = origin_on(predictions.origin, [split])
            divided[split] = replace(predictions, expressions=expressions, origin=origin)
    return divided


def origin_on(origin: dict[str, str], splits: Iterable[str]) -> dict[str, str]:
    """Narrow the origin of pooled predictions to some of their splits. Any other origin is returned as it is."""
    if not any("@" in key for key in origin):
        return origin
    narrowed = {key: value for key, value in origin.items() if key.partition("@")[0] not in _OF_ONE_SPLIT}
    splits = sorted(splits, key=split_order)
    for key in _OF_ONE_SPLIT:
        values = {f"{key}@{split}": origin[f"{key}@{split}"] for split in splits if f"{key}@{split}" in origin}
        if not values:
            continue
        if key == _PHOTOS:
            narrowed[key] = PHOTOS_SEPARATOR.join(values.values())
        else:
            narrowed[key] = str(sum(map(int, values.values())))
        if len(splits) > 1:
            narrowed |= values
    return narrowed
