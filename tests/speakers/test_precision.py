"""The rows that pad a bfloat16 product on a CPU leave few shapes, and change no result."""

import pytest
import torch

from refgen.decoding import Sampling
from refgen.losses import CrossEntropy
from refgen.speakers import precision
from refgen.speakers.precision import pad_rows, padded_length
from support import both_speakers, gradient, tiny_speaker, world


def test_padding_leaves_few_counts_of_rows_and_adds_little():
    counts = {rows: len(pad_rows(torch.empty(rows, 1))) for rows in range(1, 4097)}
    assert len(set(counts.values())) == 48
    assert all(rows <= padded <= max(rows + 15, rows * 1.125) for rows, padded in counts.items())


@both_speakers
def test_padding_changes_no_candidate_loss_or_gradient(speaker_kind, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)  # torch emulates what the CPU lacks
    speaker, (batch, _), added = tiny_speaker("tree", dtype=torch.float32, kind=speaker_kind), world(), []

    def step(pad):
        monkeypatch.setattr(precision, "padded_length", pad)
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            unrolling = speaker.unroll(batch.features)
            candidates = Sampling()(unrolling, 3)
            loss = sum(CrossEntropy()(scored) for scored in unrolling.score(candidates, batch.targets))
        return candidates, loss.item(), gradient(loss, speaker)

    def counted(rows):
        added.append(padded_length(rows) - rows)
        return padded_length(rows)

    padded, plain = step(counted), step(lambda rows: rows)
    assert max(added) > 0
    assert torch.equal(padded[0], plain[0])
    assert padded[1] == pytest.approx(plain[1], rel=1e-3)
    assert (padded[2] - plain[2]).norm() < 1e-2 * plain[2].norm()


def test_the_decision_to_pad_does_not_break_a_compiled_graph():
    def step(rows):
        return rows + precision.needs_padding(rows.device)

    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(step, fullgraph=True, backend="eager")(torch.zeros(1)) == step(torch.zeros(1))
