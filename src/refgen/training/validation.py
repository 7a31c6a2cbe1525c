"""Scores the validation split's greedy expressions and its listening, once and as a whole."""

import logging
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from refgen.inference.listening import Ear
from refgen.metrics.scores import Scorer, Scores
from refgen.models.scenes import Scenes
from refgen.runs.checkpoint import Model
from refgen.training.datamodule import ReferentData
from refgen.training.health import Health
from refgen.training.loggers import log_values
from refgen.training.settings import ValidationConfig

log = logging.getLogger(__name__)

_ANNOUNCED = {"cider": "CIDEr %.3f", "bleu_1": "BLEU-1 %.3f", "meteor": "METEOR %.3f", "asl": "ASL %.2f"}
_ANNOUNCED |= {"vocabulary": "vocabulary %d", "ttr": "TTR %.3f", "listener_accuracy": "listener accuracy %.3f"}


class ValidationScores(Callback):
    """`on_scores` is told each set of scores, with the epochs trained, after it is logged."""

    def __init__(
        self,
        config: ValidationConfig,
        data: ReferentData,
        model: Model,
        scorer: Scorer,
        health: Health,
        on_scores: Callable[[Trainer, Scores, float], None],
    ) -> None:
        self._config, self._data, self._model = config, data, model
        self._scorer, self._health, self._on_scores = scorer, health, on_scores
        self._scenes = Scenes.load(data.dataset, data.val.referents, data.cache) if model.listens else None
        self._outputs: list[Any] = []
        self.last_step: int | None = None

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._outputs.append(outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        outputs, self._outputs, self.last_step = self._outputs, [], trainer.global_step
        scores: Scores = {}
        values: dict[str, Any] = {}
        if self._model.speaks:
            said = {
                self._data.val.referents[row]: self._data.vocabulary.decode(tokens)
                for output in outputs
                for row, tokens in zip(output["rows"].tolist(), output["tokens"].tolist(), strict=True)
            }
            predictions = {referent.ref_id: text for referent, text in said.items()}
            scores = self._scorer.score(list(said), predictions, meteor=self._config.meteor)
            if count := self._config.samples:
                shown = sorted(said)[:: max(1, len(said) // count)][:count]
                values["val/samples"] = " | ".join(f"{r.ref_id}: {said[r]} ({r.references[0]})" for r in shown)
        if self._scenes is not None:
            found = Ear(self._model, self._scenes).finds([r.references for r in self._data.val.referents])
            scores["listener_accuracy"] = float(found.nanmean())
        values |= {f"val/{key}": value for key, value in scores.items() if value is not None}
        epochs = self._health.epochs
        log_values(trainer, values, epochs)
        figures = (form % scores[key] for key, form in _ANNOUNCED.items() if scores.get(key) is not None)
        log.info("epoch %g, validation: %s", round(epochs, 2), ", ".join(figures))
        self._on_scores(trainer, scores, epochs)
