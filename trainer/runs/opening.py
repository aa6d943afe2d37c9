"""Opens a saved run. Whatever uses a run takes its model, classes, preprocessing and data from here."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.config.train import TrainConfig
from trainer.config.trust import Trust
from trainer.data.sources import Dataset, Images
from trainer.data.transforms.pipeline import Preprocessing
from trainer.evaluation.tally import Scores
from trainer.models.classifier import Classifier, preprocessing_for
from trainer.models.ensemble import Ensemble, prefix_of
from trainer.models.temperature import Temperature
from trainer.runs import checkpoint, run_data, withheld
from trainer.runs.checkpoint import Checkpoint, DamagedCheckpointError
from trainer.runtime import shell
from trainer.runtime.errors import UserError
from trainer.runtime.literals import for_override

log = logging.getLogger(__name__)

NO_CODE = Trust()


@dataclass(frozen=True)
class SavedRun:
    """One checkpoint of a run. `config` is the run's own, or that with the user's overrides."""

    saved: Checkpoint
    config: TrainConfig
    trust: Trust

    @property
    def path(self) -> Path:
        return self.saved.path

    @property
    def classes(self) -> list[str]:
        return self.saved.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return preprocessing_for(self.config.data, self.saved.preprocessing)

    def under(self, config: TrainConfig) -> "SavedRun":
        return dataclasses.replace(self, config=config)

    def require_trusted(self, *sections: Any) -> None:
        """Refuses to go on if these parts of the config call code that the user has not named."""
        self.trust.require(sections, self.path)
        withheld.check_arguments(sections, self.path)

    def require_paths(self, config: TrainConfig) -> None:
        """Refuses to train on with a `config` that lacks a path which the checkpoint does not hold."""
        if advice := withheld.missing(config, "", self.path):
            raise UserError(f"resume: {advice}")

    @property
    def calibration(self) -> dict[str, Any] | None:
        """Only the best weights have one."""
        return self.saved.state.get("calibration") if self.config.eval.calibrate else None

    def classifier(self, device: torch.device) -> Classifier:
        """The model with its saved weights and its temperature, in fp32 and in evaluation mode."""
        saved, weights = self.saved, self.saved.tensors["model"]
        if not saved.members:
            return self._restored(saved.config, weights).to(device, saved.config.train.channels_last)
        members, normalisations = [], []
        for number, config in enumerate(saved.members):
            prefix = prefix_of(number)
            own = {
                name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)
            }
            members.append(self._restored(config, own))
            normalisations.append(preprocessing_for(config.data, saved.preprocessing))
        model = Ensemble([each.model for each in members], normalisations, saved.config.activation).eval()
        channels_last = all(config.train.channels_last for config in saved.members)
        return dataclasses.replace(members[0], model=model).to(device, channels_last)

    def _restored(self, trained: TrainConfig, weights: dict[str, Tensor]) -> Classifier:
        model = self.trust.model_config(trained.model, self.path)
        withheld.check_arguments(trained.model, self.path)
        size = self.saved.preprocessing.size
        restored = Classifier.restore(model, self.classes, self.preprocessing, weights, size, self.path)
        if self.calibration:
            Temperature(self.calibration["temperature"], trained.activation).attach_to(restored.model)
        return restored

    def require_one_model(self, key: str) -> None:
        if self.saved.members:
            raise UserError(
                f"{key}: {self.saved.folder} is an ensemble, and this needs one model. Name the folder of a "
                "fold in it, or train one model on everything with data.val_fraction=0."
            )

    def images(self, split: str) -> Images:
        """The run's `val` or `test` images, labelled with its classes."""
        with self._reading_data():
            return run_data.for_evaluation(self.config.data, self.saved, split)

    def dataset(self) -> Dataset:
        """The run's training and validation images, each on the side that it had."""
        with self._reading_data():
            data = run_data.for_training(self.config.data, self.saved)[0]
        if not len(data.val):
            raise UserError(
                f"{self.saved.folder} has trained on all of its images, and has none for validation. Use a "
                "run that held some out, such as one fold, or give others, as with data.val_list."
            )
        return data

    @contextlib.contextmanager
    def _reading_data(self) -> Iterator[None]:
        self.require_trusted(dataclasses.replace(self.config.data, train_transforms=(), eval_transforms=()))
        try:
            yield
        except UserError as error:
            if advice := withheld.missing(self.config.data, "data", self.path):
                raise UserError(f"{error}\n{advice}") from None
            raise

    def validation_scores(self, metrics: dict[str, Any]) -> Scores | None:
        """What the weights scored in training, given their `metrics`. Only a best checkpoint holds that."""
        return Scores.load(metrics, self.saved.tensors["scores"], self.config.multilabel)


def open_run(
    given: str | os.PathLike[str],
    key: str,
    trust: Trust = NO_CODE,
    sections: tuple[str, ...] = ("model",),
    preferred: str = "best",
) -> SavedRun:
    """Open a checkpoint file, or the `preferred` one of a run folder, which the user named under `key`.

    Only the tensors of the named `sections` are read.
    """
    saved = checkpoint.load(os.fspath(given), key, preferred, sections)
    saved.config = withheld.with_environment(saved.config, trust.allowed(saved.config))
    saved.members = [withheld.with_environment(each, trust.allowed(each)) for each in saved.members]
    return SavedRun(saved, saved.config, trust)


def open_to_resume(given: str, trust: Trust, fall_back: bool) -> tuple[SavedRun, bool]:
    """The run's last checkpoint, and whether that was damaged, so that the one before stands in for it."""
    try:
        return open_run(given, "resume", trust, checkpoint.SECTIONS, "last"), False
    except DamagedCheckpointError as error:
        previous = error.path.with_stem("previous")
        if error.path.stem != "last" or not previous.is_file():
            raise
        if not fall_back:
            override = shell.quote(f"resume={for_override(str(previous))}")
            raise UserError(f"{error} To go on from the one before, use {override}") from None
        log.warning(f"{error} Falling back to {previous}.")
        return open_run(previous, "resume", trust, checkpoint.SECTIONS), True
