"""Calls the user's checkout of ruotianluo/self-critical.pytorch (commit 4c48a33) on our batches."""

import contextlib
import io
import os
import pickle
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.contenders import ALPHA, RATE, SAMPLES, Contender, ngrams, update
from benchmarks.setting import Setting
from refgen.errors import RefgenError
from refgen.models import Batch
from refgen.text import END, PAD

_REFERENCES = 3
_WARM_UP_STEPS = 15


class Peer(Contender):
    """Its `newfc` model at our sizes, without dropout. Its sequence loss is `new_self_critical` over five samples,
    which costs what its `risk` loss costs and does not divide by zero on ties. Its end token is 0.
    """

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        checkout = setting.options.peer.resolve()
        sys.path[:0] = [str(checkout), str(checkout / "cider")]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                from captioning import models
                from captioning.modules.loss_wrapper import LossWrapper
                from captioning.utils.rewards import init_scorer
        except ImportError as error:
            raise RefgenError(f"The peer in {checkout} cannot be imported ({error}). Install what it lacks.") from error

        with tempfile.TemporaryDirectory() as folder:  # it reads its frequencies from ./data
            self._write_frequencies(Path(folder) / "data" / "train.p")
            here = Path.cwd()
            os.chdir(folder)
            init_scorer("train")
            os.chdir(here)
        options = self._options()
        self.model = models.setup(options).to(self.device)
        self.wrapper = LossWrapper(self.model, options)

        # Its cell differs from ours, so it cannot take our weights. Word frequencies give it a realistic length.
        targets = self.data.train.targets.flatten().long()
        counts = (
            targets[targets != PAD].where(targets[targets != PAD] != END, 0).bincount(minlength=options.vocab_size + 1)
        )
        self.model.logit.bias.data.copy_((counts + 1e-3).log())
        self.optimizer = torch.optim.Adam(self.model.parameters(), 10 * RATE)
        self.turn("MLE", _WARM_UP_STEPS)
        self.optimizer.param_groups[0]["lr"] = RATE

    def _options(self) -> Namespace:
        config, tokens = self.speaker.config, self.data.vocabulary.tokens
        sizes = {
            "input_encoding_size": config.embedding_size,
            "rnn_size": config.hidden_size,
            "num_layers": 1,
        }
        sizes |= {"fc_feat_size": sum(self.speaker.widths.values()), "att_feat_size": 1, "att_hid_size": 1}
        off = ("drop_prob_lm", "label_smoothing", "use_ppo", "bleu_reward_weight", "entropy_reward_weight")
        return Namespace(
            **sizes,
            **dict.fromkeys((*off, "self_cider_reward_weight", "ppo_cliprange", "ppo_kl_coef"), 0),
            caption_model="newfc",
            vocab_size=len(tokens) - 1,
            vocab={str(index): token for index, token in enumerate(tokens)},
            max_length=config.max_length,
            structure_loss_type="new_self_critical",
            structure_loss_weight=ALPHA,
            struc_use_logsoftmax=True,
            train_sample_method="sample",
            train_beam_size=1,
            train_sample_n=SAMPLES,
            cider_reward_weight=1,
        )

    def _write_frequencies(self, path: Path) -> None:
        frequency: dict[tuple[object, ...], float] = defaultdict(float)
        for references in self.data.train.references.tolist():
            texts = ([str(token) for token in row if token != PAD] + ["0"] for row in references if row[0] != PAD)
            for gram in {gram for text in texts for gram in ngrams(text)}:
                frequency[gram] += 1
        path.parent.mkdir()
        path.write_bytes(pickle.dumps({"document_frequency": frequency, "ref_len": len(self.data.train)}))

    def step(self, loss: str, batch: Batch) -> None:
        words = batch.targets.where(batch.targets != END, 0)
        counts = (words[..., 0] != 0).sum(1)
        # Its loader gives every image the same number of references, by repeating some.
        chosen = torch.arange(_REFERENCES, device=self.device) % counts[:, None]
        labels = torch.nn.functional.pad(words.gather(1, chosen[..., None].expand(-1, -1, words.shape[2])), (1, 1))
        masks = torch.arange(labels.shape[2], device=self.device) < (labels != 0).sum(2, keepdim=True) + 2
        references = [rows[:count] for rows, count in zip(words.cpu().numpy(), counts.tolist(), strict=True)]
        self._features = torch.cat([block.float() for block in batch.features.values()], 1)
        self._features = torch.nn.functional.normalize(self._features)
        inputs = self._features, self._features[:, :0, None], labels, masks.float(), None, references
        with contextlib.redirect_stdout(io.StringIO()):
            output = self.wrapper(*inputs, torch.arange(len(words)), False, loss != "MLE", False)
        update(self.optimizer, output["loss"])

    @torch.no_grad()
    def facts(self) -> tuple[float, float]:
        options = {"sample_method": "sample", "sample_n": SAMPLES}
        samples, _ = self.model(self._features, self._features[:, :0, None], None, opt=options, mode="sample")
        self.length = (samples > 0).sum(1).float().mean().item()
        return super().facts()
