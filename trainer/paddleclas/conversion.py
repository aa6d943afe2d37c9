"""Converts a whole PaddleClas config, section by section."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import Count
from trainer.config.train import parse_train_config
from trainer.paddleclas import run_settings, scoring
from trainer.paddleclas.distillation import Roles, convert_pair, normalise_teacher_like_student
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import WRONG_VALUE, Entry, Fate, Ledger, Section
from trainer.paddleclas.loaders import convert_loaders
from trainer.paddleclas.losses import convert_loss
from trainer.paddleclas.models import Model, Replacement, carried_weights, convert_model, write_model
from trainer.paddleclas.optimizers import convert_optimizer
from trainer.paddleclas.schedules import convert_schedule
from trainer.runtime.errors import UserError

_OTHER_TRAINING = {
    "Slim": "pruning and quantisation have no counterpart",
    "SSL": "semi-supervised training has no counterpart",
    "UnLabelLoss": "semi-supervised training has no counterpart",
    "MLDecoder": "the ML-Decoder head has no counterpart",
}


@dataclass(frozen=True)
class Conversion:
    draft: Draft
    entries: list[Entry]
    infer_arguments: list[str]

    def with_fate(self, *fates: Fate) -> list[Entry]:
        return [entry for entry in self.entries if entry.fate in fates]


def convert(
    values: dict[Any, Any],
    config_dir: Path,
    replacement: Replacement | None = None,
    teacher: str | None = None,
) -> Conversion:
    """Our config for a PaddleClas config, and what became of each key. A refusal does not stop the work."""
    # The order matters: later sections read what earlier ones wrote into the draft.
    ledger, draft = Ledger(), Draft(config_dir)
    top = Section(ledger, values)
    run = top.child("Global", required=True)
    run_settings.convert_global(run, draft)
    run_settings.convert_amp(top.child("AMP"), draft)
    if "EMA" in top:
        run_settings.convert_ema(top.child("EMA"), draft)
    model, roles = _convert_arch(top.child("Arch", required=True), run, replacement, teacher, draft)
    if model.classes is None:
        model.classes = run.get("class_num", Count)
    else:
        run.no_effect("class_num", "Arch.class_num replaces it, as in PaddleClas")
    loaders = top.child("DataLoader", required=True)
    evaluation = convert_loaders(loaders, model, draft)
    if draft.get("distill", "model"):
        normalise_teacher_like_student(draft)
    convert_loss(top.child("Loss", required=True), roles, draft)
    if isinstance(values.get("Optimizer"), list):
        top.refuse("Optimizer", "one optimizer trains the whole model here", cause="several optimizers")
    else:
        optimizer = top.child("Optimizer", required=True)
        convert_optimizer(optimizer, model, draft)
        convert_schedule(optimizer.child("lr", required=True), draft)
    _note_number_of_gpus(loaders.child("Train").child("sampler"), draft)
    scoring.convert_metrics(top.child("Metric"), draft)
    infer_arguments = scoring.convert_infer(top.child("Infer"), evaluation, draft)
    for key in top.unread():
        if key in _OTHER_TRAINING and key in top:
            top.refuse(key, _OTHER_TRAINING[key])
        elif not isinstance(values[key], dict):
            top.no_effect(key, "PaddleClas reads only sections; an alias to it has its value")
    entries = ledger.close(values)
    if all(entry.fate != "refused" for entry in entries):
        entries += _refusals_by_our_schema(draft)
    return Conversion(draft, entries, infer_arguments)


def _convert_arch(
    section: Section, run: Section, replacement: Replacement | None, teacher: str | None, draft: Draft
) -> tuple[Model, Roles | None]:
    # PaddleClas loads these last, over the weights of Arch.
    keys = [key for key in ("checkpoints", "pretrained_model") if run.get(key, str)]
    whole = run.get(keys[0], str) if keys else None
    roles, synced = None, section.get("use_sync_bn", bool, False)
    if section.values.get("name") in ("DistillationModel", "AttentionModel"):
        model, roles = convert_pair(section, replacement, teacher, draft, whole)
    else:
        model = convert_model(section, replacement, with_weights=not whole)
        if whole and section.values.get("pretrained"):
            section.no_effect("pretrained", f"Global.{keys[0]} replaces it, as in PaddleClas")
        if teacher:
            section.notice(None, "teacher= is not used, because this is no DistillationModel")
    if whole:
        model.weights = carried_weights(run, keys[0], whole, model)
    if keys[:1] == ["checkpoints"]:
        run.approximate("checkpoints", "the optimizer and the epochs start anew; resume=RUN is for our runs")
        if keys[1:]:
            run.no_effect("pretrained_model", "Global.checkpoints replaces it, as in PaddleClas")
    if synced:
        _sync_batch_norm(section, run, model, draft)
    write_model(model, draft)
    return model, roles


def _sync_batch_norm(section: Section, run: Section, model: Model, draft: Draft) -> None:
    if model.legacy_norm:
        note = (
            "Paddle passes over this model's older kind of batch norm; distributed.sync_batch_norm does not"
        )
        section.no_effect("use_sync_bn", note)
    elif run.get("device", str, "gpu") != "gpu":
        section.no_effect("use_sync_bn", "PaddleClas too ignores it, unless the device is gpu")
    else:
        draft.set("distributed", sync_batch_norm=True)


def _note_number_of_gpus(sampler: Section, draft: Draft) -> None:
    cards = 8 if draft.choices["optimizer"] == "adamw" else 4
    size, accumulate = draft.get("train", "batch_size"), draft.get("train", "accumulate")
    sampler.notice(
        "first_bs" if "first_bs" in sampler else "batch_size",
        f"{size} images are one card's share, and the learning rate suits all cards together. PaddleClas "
        f"assumes {cards} cards for this optimizer: to match them, add distributed.nproc={cards}, or "
        f"train.accumulate={cards * accumulate} on one",
    )


def _refusals_by_our_schema(draft: Draft) -> list[Entry]:
    try:
        parse_train_config(draft.composed())
    except UserError as error:
        return [Entry("the converted config", "refused", str(error).removesuffix("."), cause=WRONG_VALUE)]
    return []
