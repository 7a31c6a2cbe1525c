"""The speaker-listener-reinforcer's losses, against sentence-by-sentence arithmetic."""

import itertools
import math

import pytest
import torch
from torch import nn

from refgen.batches.tokens import continues
from refgen.losses.ranking import match_loss
from refgen.strategies import Listening, SpeakerListenerReinforcer
from refgen.strategies.optimizer import OptimizerConfig
from refgen.text import END, PAD, START
from support import both_engines, every_sequence
from support.scenes import awkward_data, bound

PARTS = ("wrong_object", "wrong_expression", "listener", "reinforcer")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return awkward_data(tmp_path_factory.mktemp("awkward"))


def slr(*parts, **settings):
    return SpeakerListenerReinforcer(**{f"{part}_weight": float(part in parts) for part in PARTS} | settings)


def trained_gradient(loss, module):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


def one_object(speaker, features, row):
    """The joint visual vector and the listener's, for one object."""
    blocks = [features[name][row].double() for name in speaker.widths]
    scaled = [
        scale * block / block.norm().clamp(min=1e-12)
        for scale, block in zip(speaker.projection.scales, blocks, strict=True)
    ]
    visual = speaker.projection(torch.cat(scaled))
    return visual, speaker.listener.objects(visual)


def one_sentence(speaker, visual, tokens):
    """Each token's log-probability, from one LSTM cell that reads the word and the visual input side by side."""
    decoder, state, found = speaker.decoder, None, []
    weights = dict(decoder.lstm.named_parameters())
    weights["weight_ih"] = torch.cat([weights["weight_ih"], decoder.visual.weight], dim=1)
    for before, token in zip([START, *tokens], tokens, strict=False):
        inputs = torch.cat([decoder.embedding.weight[before], *visual])
        state = torch.func.functional_call(nn.LSTMCell(18, 7), weights, (inputs, state))
        found.append(decoder.output(state[0]).log_softmax(0)[token])
    return torch.stack(found)


def embed_sentence(speaker, tokens):
    words = speaker.decoder.embedding.weight[[token for token in tokens if token != END]]
    return speaker.listener.expressions(speaker.listener.reader(words)[0][-1])


@both_engines
def test_the_loss_and_its_gradient_equal_the_papers_sentence_by_sentence(data, engine):
    weights = {"wrong_object_weight": 0.7, "wrong_expression_weight": 0.2, "listener_weight": 1.5}
    strategy, batch = bound(slr(**weights, mmi_margin=0.02, listener_margin=0.01), data, engine)
    speaker, wrong = strategy.speaker, strategy.draw_wrong(batch)
    strategy.draw_wrong = lambda batch: wrong
    tokens, hinges = [], []
    for row, column in (batch.targets[..., 0] != PAD).nonzero().tolist():
        target, other = (one_object(speaker, features, row) for features in (batch.features, wrong.features))
        reference, negative = (
            [t for t in part[row, column].tolist() if t != PAD] for part in (batch.targets, wrong.expressions)
        )
        tokens.append(one_sentence(speaker, target, reference))
        right, cosine = tokens[-1].mean(), embed_sentence(speaker, reference) @ target[1]
        gaps = [
            0.7 * (0.02 + one_sentence(speaker, other, reference).mean() - right),
            0.2 * (0.02 + one_sentence(speaker, target, negative).mean() - right),
            1.5 * (0.01 + embed_sentence(speaker, reference) @ other[1] - cosine),
            1.5 * (0.01 + embed_sentence(speaker, negative) @ target[1] - cosine),
        ]
        hinges.append(torch.stack(gaps).relu())
    assert 0 < (torch.stack(hinges) > 0).float().mean() < 1  # both sides of the margin are tried
    expected, found = torch.stack(hinges).mean(0).sum() - torch.cat(tokens).mean(), strategy.loss(batch)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(trained_gradient(found, strategy), trained_gradient(expected, strategy))


def test_the_reinforcers_term_is_on_average_the_gradient_of_the_expected_reward(data):
    strategy, _ = bound(slr("reinforcer"), data)
    speaker, reinforcer, batch = strategy.speaker, strategy.reinforcer, data.train.batch(torch.tensor([0]))
    sequences = every_sequence(1, len(data.vocabulary.words), 2)[:, ::3]
    sequences = nn.functional.pad(sequences, (0, 1))
    sequences[..., 2] = torch.where(continues(sequences[..., 1]), END, PAD)
    probs = strategy.search.policy.log_probs(*speaker.unroll(batch.features).score(sequences)).sum(-1).exp()[0]
    rewards = reinforcer(reinforcer.embed_objects(batch.features), reinforcer.embed_expressions(sequences)).sigmoid()[0]
    terms = [
        strategy._reinforce_loss(*speaker.unroll(batch.features).score(one), batch) for one in sequences.split(1, 1)
    ]
    found = probs.detach() @ torch.stack(terms)
    expected = (
        -probs @ (rewards - 0.5) / strategy.reference_length + probs.detach() @ (rewards - strategy.baseline) ** 2
    )
    torch.testing.assert_close(trained_gradient(found, strategy), trained_gradient(expected, strategy))


@pytest.mark.parametrize("parts", [*itertools.combinations(PARTS, 3), (), PARTS])
def test_each_part_switches_off_and_the_engines_agree(data, parts):
    results = []
    for engine in ("tree", "fixed"):
        strategy, batch = bound(slr(*parts), data, engine)
        loss = strategy.loss(batch)
        results.append((loss, trained_gradient(loss, strategy)))  # which fails if a trained weight is unused
        assert {key for key in strategy.take_tracked() if key.endswith("_loss")} == {
            f"{p}_loss" for p in ("token", *parts)
        }
    torch.testing.assert_close(*results)
    assert results[0][1].isfinite().all()


@pytest.mark.parametrize("make", [Listening, SpeakerListenerReinforcer])
def test_a_step_reads_no_value_back_and_runs_in_mixed_precision(data, make):
    strategy, batch = bound(make(), data, "auto", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = strategy.loss(batch)
    assert trained_gradient(loss, strategy).isfinite().all()
    strategy.to("meta").loss(batch.to("meta")).backward()
    assert all(p.grad.shape == p.shape for p in strategy.parameters() if p.requires_grad)


@pytest.mark.parametrize("read", ["every text", "one text", "no text"])
def test_the_reader_has_the_states_and_gradients_of_torchs_lstm(data, read):
    strategy, batch = bound(Listening(), data)
    reader = strategy.speaker.listener.reader
    embedding = strategy.speaker.decoder.embedding
    tokens = batch.targets.flatten(0, 1)
    ours = reader.encode(embedding, tokens)
    torchs = reader.fixed_shapes(embedding, tokens, continues(tokens).sum(-1))
    torch.testing.assert_close(ours, torchs)

    d_states = torch.randn_like(ours)
    d_states[{"every text": len(tokens), "one text": 1, "no text": 0}[read] :] = 0
    weights = [embedding.weight, *reader.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(states, weights, d_states) for states in (ours, torchs)))
    assert not reader.encode(embedding, torch.zeros_like(tokens)).any()


def test_the_reinforcer_learns_first_and_is_then_frozen(data):
    strategy, batch = bound(SpeakerListenerReinforcer(), data, dtype=torch.float32)
    strategy._optimizer = OptimizerConfig(lr=0.02)
    strategy.pretrain_reinforcer([[batch] * 150])
    reinforcer = strategy.reinforcer
    matches = reinforcer(
        reinforcer.embed_objects(batch.features),
        reinforcer.embed_expressions(batch.targets[[0, 3], 0]).expand(6, -1, -1),
    )
    assert (matches[[0, 3]] > 0).tolist() == [[True, False], [False, True]]  # "left man" and "dog"
    strategy.loss(batch).backward()
    assert all(parameter.grad is None for parameter in reinforcer.parameters())


def test_the_match_loss_is_binary_cross_entropy_with_two_negatives():
    logits, mask = torch.randn(3, 4, 2), torch.rand(4, 2) < 0.7
    labels = torch.tensor([1.0, 0, 0])[:, None].expand(3, int(mask.sum()))
    expected = nn.functional.binary_cross_entropy_with_logits(logits[:, mask], labels)
    torch.testing.assert_close(match_loss(*logits, mask), expected)


def test_the_rates_hold_and_then_fall_tenfold():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    config = OptimizerConfig(4e-4, beta1=0.8, visual_lr=4e-5, tenfold_steps=4)
    adam = config.adam(weights, visual=weights[1:])
    schedule, rates = config.schedule(adam), []
    for _ in range(13):
        rates += [group["lr"] for group in adam.param_groups]
        adam.step()
        schedule.step()
    factors = [1, 1, 1, 1 / math.sqrt(10), 0.1, 0.1 / math.sqrt(10), 0.01]
    assert rates[::4] == pytest.approx([4e-4 * factor for factor in factors])
    assert rates[1::4] == pytest.approx([4e-5 * factor for factor in factors])
    assert adam.defaults["betas"] == (0.8, 0.999)
