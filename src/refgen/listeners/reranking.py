"""Reranking of beams with a listener, jointly for all objects of an image (Yu et al. 2017)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from refgen.data.records import Referent, group_by
from refgen.errors import require
from refgen.listeners.base import COSINE_TEMPERATURE, ListenerScorer
from refgen.text import gist

LISTENER_WEIGHT = 5.0
"""The weight of a margin in cosines. Other scores are first brought to that scale, by their temperature."""
REPEAT_COST = 20.0
MOST_REFERENTS = 200


def require_rerankable(referents: Sequence[Referent]) -> None:
    """Refuse a photo with so many referents that the joint choice would take too long."""
    image_id, count = Counter(referent.image_id for referent in referents).most_common(1)[0]
    require(
        count <= MOST_REFERENTS,
        f"--rerank chooses jointly for a photo's referents, and image_id {image_id} has {count:,}, over the limit of "
        f"{MOST_REFERENTS}. Use --beam or --pragmatic alone.",
    )


def rerank(
    referents: Sequence[Referent], perplexities: Sequence[Mapping[str, float]], scorer: ListenerScorer
) -> list[str]:
    """Choose one expression for each referent among its candidates.

    A candidate's score is minus its perplexity, plus `LISTENER_WEIGHT` times the listener's margin for its target.

    Args:
        referents: The referents, which are those of `scorer`.
        perplexities: For each referent, its candidates with their perplexities under the speaker.
        scorer: The listener and the referents.
    """
    margins = _listener_margins(referents, [list(beam) for beam in perplexities], scorer)
    weight = LISTENER_WEIGHT * (COSINE_TEMPERATURE / scorer.listener.temperature)
    # Two referents may share an object, so a photo's candidates are kept by object.
    candidates_by_image: dict[int, dict[int, dict[str, float]]] = {}
    for referent, beam, beam_margins in zip(referents, perplexities, margins, strict=True):
        scores = {}
        for text, margin in zip(beam, beam_margins, strict=False):  # The margins are padded to the widest beam.
            scores[text] = -beam[text] + weight * margin
        candidates_by_image.setdefault(referent.image_id, {})[referent.object_id] = scores

    chosen: dict[int, str] = {}
    for candidates_by_object in candidates_by_image.values():
        texts = choose_jointly(list(candidates_by_object.values()))
        chosen.update(zip(candidates_by_object, texts, strict=True))
    return [chosen[referent.object_id] for referent in referents]


def rerank_photo(perplexities: Sequence[Mapping[str, float]], logits: Mapping[str, Tensor]) -> list[list[str]]:
    """Order the candidates of each box on one photo with `rank_jointly`, by the scores of `rerank`.

    Args:
        perplexities: For each box, its candidates with their perplexities under the speaker.
        logits: For each candidate, the listener's `[boxes]` scores over its temperature.
    """
    candidates = []
    for box, beam in enumerate(perplexities):
        scores = {}
        for text, perplexity in beam.items():
            rivals = logits[text].tolist()
            target = rivals.pop(box)
            margin = target - max(rivals, default=0)
            scores[text] = -perplexity + LISTENER_WEIGHT * COSINE_TEMPERATURE * margin
        candidates.append(scores)
    return rank_jointly(candidates)


def rank_jointly(candidates: Sequence[Mapping[str, float]]) -> list[list[str]]:
    """Order each object's scored candidates: first that of `choose_jointly`, and then the rest by score."""
    rankings = []
    for chosen, scores in zip(choose_jointly(candidates), candidates, strict=True):
        others = [text for text in scores if text != chosen]
        rankings.append([chosen, *sorted(others, key=scores.__getitem__, reverse=True)])
    return rankings


def choose_jointly(candidates: Sequence[Mapping[str, float]], repeat_cost: float = REPEAT_COST) -> list[str]:
    """Pick one candidate per object to maximise the total score, minus `repeat_cost` for each pair with one `gist`.

    The k-th use of a meaning adds k − 1 pairs. With one column for each use, this is a linear assignment problem.

    Args:
        candidates: For each object, its candidates with their scores.
        repeat_cost: What it costs to say the same of two objects.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    wordings = [_best_wordings(scores) for scores in candidates]
    uses = Counter(meaning for texts in wordings for meaning in texts)
    columns = [(meaning, earlier_uses) for meaning, count in uses.items() for earlier_uses in range(count)]
    gains = np.full((len(candidates), len(columns)), -np.inf)
    for row, (scores, texts) in enumerate(zip(candidates, wordings, strict=True)):
        for column, (meaning, earlier_uses) in enumerate(columns):
            if meaning in texts:
                gains[row, column] = scores[texts[meaning]] - repeat_cost * earlier_uses
    _, chosen_columns = linear_sum_assignment(gains, maximize=True)
    return [texts[columns[column][0]] for texts, column in zip(wordings, chosen_columns, strict=True)]


def _best_wordings(scores: Mapping[str, float]) -> dict[str, str]:
    """Map each meaning among an object's candidates to the candidate that has it and the highest score."""
    return {meaning: max(texts, key=scores.__getitem__) for meaning, texts in group_by(scores, gist).items()}


def _listener_margins(
    referents: Sequence[Referent], texts: Sequence[Sequence[str]], scorer: ListenerScorer
) -> list[list[float]]:
    """Subtract from each text's score for its target its best score for another referred object, or 0 if none is."""
    referred_ids = torch.tensor([referent.object_id for referent in referents])
    temperature = scorer.listener.temperature
    margins = []
    for scores, object_ids, _ in scorer.scores(texts):
        if scorer.listener.scores_are_relative:  # Without a rival, nothing would cancel each text's arbitrary offset.
            scores = temperature * (scores.double() / temperature).log_softmax(-1)
        is_rival = torch.isin(object_ids, referred_ids) & (object_ids != object_ids[:, :1])
        best_rival = scores.masked_fill(~is_rival[:, None], -math.inf).amax(-1).nan_to_num(neginf=0)
        margins += (scores[..., 0].double() - best_rival.double()).tolist()
    return margins
