"""The texts that beam search finds for one box, and the rules that reword them."""

from collections.abc import Callable
from typing import NamedTuple

from refgen.batches.tokenizer import Tokenizer, decode_with_scores
from refgen.decoding import Beam
from refgen.inference.place_words import by_place, has_no_noun, is_misnamed
from refgen.speakers.unrolling import Unrolling


class BoxBeam(NamedTuple):
    """The texts that beam search found for a box, the likeliest first."""

    probabilities: dict[str, float]
    perplexities: dict[str, float]
    """Per token."""

    def by_place(self, name: str) -> "BoxBeam":
        """Keep what gives only the object's place or size, and call it `name`. If nothing does, give the name alone."""
        return self._reworded(lambda text: by_place(text, name), name)

    def rightly_named(self, name: str) -> "BoxBeam":
        """Reword by its place, or else drop, each text that has no noun, or that of another category than `name`."""

        def reword(text: str) -> str | None:
            return by_place(text, name) if has_no_noun(text) or is_misnamed(text, name) else text

        return self._reworded(reword, name)

    def _reworded(self, reword: Callable[[str], str | None], name: str) -> "BoxBeam":
        """Give each new text the figures of the likeliest text that becomes it."""
        sources: dict[str, str] = {}
        for text in self.probabilities:
            if reworded := reword(text):
                sources.setdefault(reworded, text)
        if not sources:
            return BoxBeam({name: 0.0}, {name: 1.0})
        return BoxBeam(
            {reworded: self.probabilities[text] for reworded, text in sources.items()},
            {reworded: self.perplexities[text] for reworded, text in sources.items()},
        )


def search_beams(unrolling: Unrolling, width: int, best: int, tokenizer: Tokenizer) -> list[BoxBeam]:
    """Run beam search, and keep the `best` texts of each referent."""
    beam = Beam(width)
    (scored,) = unrolling.score(beam(unrolling, best))
    log_probs = beam.policy.log_probs(scored).sum(-1)
    probabilities = decode_with_scores(scored.tokens, log_probs.double().exp().clamp(max=1), tokenizer)
    perplexities = decode_with_scores(scored.tokens, (-log_probs / scored.mask.sum(-1)).double().exp(), tokenizer)
    return list(map(BoxBeam, probabilities, perplexities))
