"""The time of one training step of the transformer, beside a plain implementation."""

import math
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks.contenders import LOSSES, Plain, Refgen
from benchmarks.setting import Setting
from benchmarks.steps import print_profile
from benchmarks.turns import Remote, ratio, take_turns
from refgen.features.hardware import has_bfloat16
from refgen.models import Batch
from refgen.results.columns import table
from refgen.text import END, PAD, START


class RefgenTransformer(Refgen):
    recipe = "transformer"


class PlainTransformer(Plain):
    """The same weights and loss through `nn.TransformerDecoder`: no cache, and sampling followed by rescoring.

    It encodes each referent once, and applies the output layer to the last position alone while it samples.
    """

    recipe = "transformer"

    def trained(self) -> list[nn.Parameter]:
        return list(self.speaker.parameters())

    def encode(self, batch: Batch) -> Tensor:
        """The scene's tokens, with their mask as one more column."""
        scene = self.speaker.scene(batch.features)
        return torch.cat([scene.tokens, scene.mask[..., None]], dim=-1)

    def _hidden(self, visual: Tensor, inputs: Tensor) -> Tensor:
        decoder, memory, length = self.speaker.decoder, visual[..., :-1], inputs.shape[1]
        embedded = decoder.embedding(inputs) + decoder.positions.weight[:length] + memory[:, :1]
        causal = nn.Transformer.generate_square_subsequent_mask(length, self.device)
        return decoder.stack(embedded, memory, causal, memory_key_padding_mask=visual[..., -1] == 0, tgt_is_causal=True)

    def _logits(self, visual: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = tokens[:, : int((tokens != PAD).sum(1).max())]
        inputs = nn.functional.pad(tokens[:, :-1], (1, 0), value=START)
        return self.speaker.decoder.output(self._hidden(visual, inputs)), tokens

    @torch.no_grad()
    def sample(self, visual: Tensor) -> Tensor:
        drawn = torch.full((len(visual), 1), START, device=self.device)
        alive = torch.ones(len(visual), dtype=torch.bool, device=self.device)
        while alive.any() and drawn.shape[1] <= self.speaker.config.max_length:
            logits = self.speaker.decoder.output(self._hidden(visual, drawn)[:, -1])
            logits[:, : END if drawn.shape[1] > 1 else END + 1] = -math.inf
            token = torch.multinomial(logits.softmax(1), 1)[:, 0].where(alive, PAD)
            alive &= token != END
            drawn = torch.cat([drawn, token[:, None]], dim=1)
        return drawn[:, 1:]


def compare(setting: Setting) -> None:
    setting.seed_run("transformer")
    precisions = {"float32": False} | ({"bfloat16": True} if has_bfloat16(setting.device) else {})
    ours = {f"refgen {name}": Remote(RefgenTransformer, setting, mixed) for name, mixed in precisions.items()}
    everyone = ours | {"plain": Remote(PlainTransformer, setting)}
    for loss in LOSSES:
        seconds = take_turns(everyone, setting.options.rounds, loss)
        rows = [
            [name, f"{1000 * median(times):.1f}", ratio(seconds["plain"], times) if name in ours else ""]
            for name, times in seconds.items()
        ]
        print(f"\n{table([[loss, 'ms a step', 'speed-up over plain'], *rows])}")
        for name, remote in ours.items():
            print_profile(name, remote, loss, median(seconds[name]), setting.options.profile)
    for remote in everyone.values():
        remote.close()
