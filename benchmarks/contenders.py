"""One training step, as refgen takes it and as it would plainly be written."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.setting import Setting
from benchmarks.turns import peak_gigabytes, timed
from refgen.batches.tokens import word_counts
from refgen.cli.startup import OPENMP
from refgen.data.records import group_by
from refgen.decoding import Sampling
from refgen.features import products
from refgen.features.hardware import keep_freed_memory
from refgen.metrics.meteor import MeteorProcess
from refgen.models import Batch
from refgen.runs.checkpoint import Model
from refgen.strategies import MLE, MinimumRisk
from refgen.strategies.optimizer import OptimizerConfig
from refgen.text import END, PAD, START
from refgen.training.capture import CapturedStep

ALPHA, SAMPLES, RATE = 0.9, 5, 5e-5
LOSSES = ("MLE", "MLE+MRT")
ONEDNN_PRODUCT = "mkldnn::_linear_pointwise"
_LONGER_TURNS_ON_A_GPU = 10  # its clock speeds up only after the first steps


class Contender:
    """All get the same batches in the same order. Making a batch is not timed."""

    steps_per_turn = 1
    recipe = "mle"

    def __init__(self, setting: Setting) -> None:
        if setting.options.same_allocator:
            keep_freed_memory()
        self.device = setting.device
        self.speaker = Model.open(setting.seed_run(self.recipe)).speaker.train().to(self.device)
        self.speaker.config.dropout = 0  # as in the mrt recipe
        self.data = setting.data(self.speaker.widths, self.speaker.config.max_objects)
        self.batches = (batch.to(self.device) for _ in itertools.count() for batch in self.data.train_dataloader())
        self.length = math.nan

    def step(self, loss: str, batch: Batch) -> None:
        raise NotImplementedError

    def turn(self, loss: str, steps: int | None = None) -> float:
        """Seconds a step."""
        steps = steps or self.steps_per_turn * (_LONGER_TURNS_ON_A_GPU if self.device.type == "cuda" else 1)
        batches = list(itertools.islice(self.batches, steps))
        return timed(lambda: [self.step(loss, batch) for batch in batches]) / steps

    def facts(self) -> tuple[float, float]:
        """Peak gigabytes, and the mean words in a recent batch of samples."""
        peak = torch.cuda.max_memory_allocated() / 1e9 if self.device.type == "cuda" else peak_gigabytes()
        return peak, self.length


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Refgen(Contender):
    steps_per_turn = 3
    environment = OPENMP

    def __init__(self, setting: Setting, mixed: bool = False, captured: bool = False) -> None:
        super().__init__(setting)
        keep_freed_memory()
        self.mixed = mixed
        self.strategies = dict(zip(LOSSES, (MLE(), MinimumRisk(SAMPLES, alpha=ALPHA)), strict=True))
        for strategy in self.strategies.values():
            strategy.bind(self.speaker, self.data.context(MeteorProcess()))
            strategy.to(self.device)
            strategy.captured_step = CapturedStep(strategy) if captured else None
        self.optimizer = OptimizerConfig(RATE).adam(self.speaker.parameters())

    def step(self, loss: str, batch: Batch) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed, cache_enabled=False):  # as Lightning
            value = self.strategies[loss].training_step(batch, 0)
        update(self.optimizer, value)

    def facts(self) -> tuple[float, float]:
        samples = Sampling()(self.speaker.unroll(next(self.batches).features), SAMPLES)
        self.length = word_counts(samples).float().mean().item()
        return super().facts()

    def profile(self, loss: str, steps: int = 5) -> list[tuple[str, float, float]]:
        """Each operator's name, own seconds and floating-point operations in a step, slowest first."""
        batches = list(itertools.islice(self.batches, steps))
        with torch.profiler.profile(with_flops=True, record_shapes=True) as profiler:
            timed(lambda: [self.step(loss, batch) for batch in batches])
        clock = "self_device_time_total" if self.device.type == "cuda" else "self_cpu_time_total"
        # A GPU's kernels are listed beside the operators that launched them, and would count twice.
        operators = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
        rows = []
        for name, calls in group_by(operators, lambda event: event.key).items():
            seconds = sum(getattr(call, clock) for call in calls) / 1e6
            rows.append((name, seconds / steps, sum(map(_operations, calls)) / steps))
        return sorted(rows, key=lambda row: -row[1])

    def product_peak(self) -> float:
        """Floating-point operations a second in the best of ten large square products."""
        side = 8192 if self.device.type == "cuda" else 2048
        square = torch.randn(side, side, device=self.device, dtype=torch.bfloat16 if self.mixed else torch.float32)
        return 2 * side**3 / min(timed(lambda: products.product(square, square)) for _ in range(10))


def _operations(call: Any) -> float:
    """Count the floating-point operations of a profiled call. The profiler knows none for oneDNN's product."""
    if call.key != ONEDNN_PRODUCT:
        return call.flops or 0
    (rows, width), (columns, _), *_ = call.input_shapes
    return 2 * rows * width * columns


def ngrams(words: Sequence[object]) -> Counter[tuple[object, ...]]:
    return Counter(tuple(words[i : i + n]) for n in range(1, 5) for i in range(len(words) - n + 1))


class Plain(Contender):
    """The same weights and loss, with `nn.LSTM`, padding to the longest, sampling then rescoring, and Python CIDEr.

    It is spared what a careful person would avoid: absent references, sampling on after all have ended, and
    counting a reference's n-grams once for each sample.
    """

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.optimizer = torch.optim.Adam(self.trained(), RATE)
        self.frequency: Counter[tuple[object, ...]] = Counter()
        for references in self.data.train.references.tolist():
            self.frequency.update({gram for row in references for gram in ngrams(_words(row))})

    def trained(self) -> list[nn.Parameter]:
        self.decoder, cell = self.speaker.decoder, self.speaker.decoder.lstm
        self.lstm = nn.LSTM(cell.input_size, cell.hidden_size, batch_first=True, device=self.device)
        self.lstm.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
        parts = (self.speaker.projection, self.decoder.embedding, self.lstm, self.decoder.output)
        return [parameter for part in parts for parameter in part.parameters()]

    def encode(self, batch: Batch) -> Tensor:
        return self.speaker.encode(batch.features)

    def step(self, loss: str, batch: Batch) -> None:
        with patch.object(products, "ONEDNN_IS_FASTER", False):  # It borrows refgen's layers, but not their speed.
            update(self.optimizer, self.loss(loss, batch))

    def loss(self, loss: str, batch: Batch) -> Tensor:
        visual = self.encode(batch)
        given = batch.targets[..., 0] != PAD
        logits, targets = self._logits(visual[given.nonzero()[:, 0]], batch.targets[given])
        mle = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
        if loss == "MLE":
            return mle
        visual = visual.repeat_interleave(SAMPLES, 0)
        logits, samples = self._logits(visual, self.sample(visual))
        banned = torch.zeros_like(logits[0])
        banned[:, :END] = banned[0, END] = -1e9
        chosen = (logits + banned).log_softmax(-1).gather(-1, samples[..., None])[..., 0]
        totals = (chosen * (samples != PAD)).sum(1).view(-1, SAMPLES)
        groups = [[_words(row) for row in group] for group in samples.view(len(totals), SAMPLES, -1).tolist()]
        self.length = sum(len(words) for group in groups for words in group) / totals.numel()
        rewards = [self._cider(group, rows) for group, rows in zip(groups, batch.references.tolist(), strict=True)]
        repeats = [[words in group[:i] for i, words in enumerate(group)] for group in groups]
        shares = totals.masked_fill(torch.tensor(repeats, device=self.device), -math.inf).softmax(1)
        return (1 - ALPHA) * mle - ALPHA * (shares * totals.new_tensor(rewards)).sum(1).mean()

    def _logits(self, visual: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = tokens[:, : int((tokens != PAD).sum(1).max())]
        heard = self.decoder.embedding(nn.functional.pad(tokens[:, :-1], (1, 0), value=START))
        return self.decoder.output(self.lstm(torch.cat([visual[:, None], heard], 1))[0][:, 1:]), tokens

    @torch.no_grad()
    def sample(self, visual: Tensor) -> Tensor:
        state, drawn = self.lstm(visual[:, None])[1], []
        token = torch.full((len(visual),), START, device=self.device)
        alive = torch.ones_like(token, dtype=torch.bool)
        while alive.any() and len(drawn) < self.speaker.config.max_length:
            output, state = self.lstm(self.decoder.embedding(token)[:, None], state)
            logits = self.decoder.output(output[:, 0])
            logits[:, : END if drawn else END + 1] = -math.inf
            token = torch.multinomial(logits.softmax(1), 1)[:, 0].where(alive, PAD)
            alive &= token != END
            drawn.append(token)
        return torch.stack(drawn, 1)

    def _vector(self, words: list[int]) -> tuple[dict[tuple[object, ...], float], list[float], int]:
        documents = math.log(len(self.data.train))
        vector = {g: count * (documents - math.log(self.frequency[g] or 1)) for g, count in ngrams(words).items()}
        squares = [0.0] * 4
        for gram, weight in vector.items():
            squares[len(gram) - 1] += weight**2
        return vector, [math.sqrt(square) or 1 for square in squares], len(words)

    def _cider(self, candidates: list[list[int]], rows: list[list[int]]) -> list[float]:
        references, scores = [self._vector(_words(row)) for row in rows if row[0] != PAD], []
        for ours, our_norms, our_length in map(self._vector, candidates):
            total = 0.0
            for theirs, norms, length in references:
                shared = (
                    min(ours[g], theirs[g]) * theirs[g] / our_norms[len(g) - 1] / norms[len(g) - 1]
                    for g in ours
                    if g in theirs
                )
                total += sum(shared) / 4 * math.exp(-((our_length - length) ** 2) / 72)
            scores.append(10 * total / len(references))
        return scores


def _words(row: list[int]) -> list[int]:
    return [token for token in row if token not in (PAD, END)]
