"""What the leading rank says and records of a run at its start, after its first step and at its end."""

import logging
from typing import Any

from omegaconf import OmegaConf

from trainer import amp
from trainer.config import op_names, stored_table
from trainer.config.losses import loss_terms
from trainer.config.model import SmallCnn
from trainer.config.schema import to_plain
from trainer.config.train import TrainConfig
from trainer.data.identity import names_of
from trainer.data.readers.custom import CustomImages
from trainer.data.sources import FileImages
from trainer.engine import micro_batches
from trainer.engine.training import Training
from trainer.evaluation import assessment, results
from trainer.evaluation.tally import describe_metrics
from trainer.reporting import class_counts, provenance
from trainer.reporting.metrics_file import thinned_records
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.runtime import device as hardware
from trainer.runtime import literals, shell
from trainer.runtime.files import replacing

log = logging.getLogger(__name__)


def write_settings(training: Training) -> None:
    with replacing(training.folder / "config.yaml") as scratch:
        scratch.write_text(OmegaConf.to_yaml(literals.escaped(training.settings())), encoding="utf-8")


def start(training: Training, given: TrainConfig) -> None:
    """`given` is the config as the user wrote it, before the data and the parts settled the rest."""
    config, data, policy, folder = training.config, training.data, training.policy, training.folder
    student, ranks = training.step.classifier, training.world.size
    write_settings(training)
    stored_table.copy_to(folder, to_plain(config.data))
    log.info(f"Run folder: {folder}")
    started = provenance.record(folder, training.device, ranks, training.pretrained_weights)
    versions = ", ".join(f"{name} {version}" for name, version in started["versions"].items())
    log.info(f"Command: {started['command']}\nVersions: {versions}", extra={"console": False})
    shape = "x".join(map(str, (student.preprocessing.channels, *student.preprocessing.size)))
    log.info(
        f"Data: {config.data.name}, {len(data.train)} training and {len(data.val)} validation "
        f"images, {len(data.classes)} classes, {shape}"
    )
    if not isinstance(data.train, CustomImages):  # Counting those would read every image.
        class_counts.announce(data.train.labels, data.val.labels, data.classes)
    if data.pool and isinstance(data.val, FileImages):
        write_csv(folder / "held_out.csv", ["path"], ([as_text(name)] for name in names_of(data.val)))
    parameters = sum(param.numel() for param in student.model.parameters())
    log.info(f"Model: {config.model.title}, {parameters:,} parameters")
    if (
        isinstance(config.model, SmallCnn)
        and not config.model.pretrained
        and isinstance(data.train, FileImages)
    ):
        log.info(
            "This small network starts from random weights. For photos, experiment=finetune learns far more."
        )
    precision = "O0, float32" if policy.level == "O0" else f"{policy.level}, {policy.dtype}"
    log.info(f"Precision: {precision}, on {hardware.describe(training.device)}")
    if ranks > 1:
        batch = ranks * config.train.batch_size
        log.info(f"Ranks: {ranks} under {config.distributed.strategy}, with {batch} images in a batch")
    if config.train.images_per_pass < config.train.batch_size:
        log.info(micro_batches.describe_parts(training))
    for idle in training.idle_keys:
        log.info(idle)
    _balancing(given, config, data.classes)
    if policy.level != "O0" and policy.dtype == "float16" and not policy.scales_loss:
        log.warning("float16 without loss scaling loses small gradients. Set amp.loss_scale.enabled=true.")
    if training.progress.steps:
        log.info(f"Resuming after step {training.progress.steps} of {training.total_steps}.")


def _balancing(given: TrainConfig, settled: TrainConfig, classes: list[str]) -> None:
    for asked, term in zip(loss_terms(given.loss), loss_terms(settled.loss), strict=True):
        if asked.balances_classes:
            weights = sorted(zip(vars(term)["class_weights"], classes, strict=True))
            (least, commonest), (most, rarest) = weights[0], weights[-1]
            log.info(f"Class weights run from {least:.3g} for {commonest!r} to {most:.3g} for {rarest!r}.")
            if given.data.sampler == "balanced":
                log.warning(
                    "Both data.sampler and loss.class_weights are balanced, so rare classes count twice."
                )


def operators(stats: amp.OperatorStats, policy: amp.Policy) -> None:
    """Shows what ran in which dtype, and which of the `amp` keys made no difference to that."""
    log.info(f"Calls in one training step:\n{stats.table()}")
    if count := stats.promote_decided:
        outcome = "float32" if policy.use_promote else policy.dtype
        log.info(
            f"use_promote={str(policy.use_promote).lower()} decided {count} "
            f"{'calls' if count > 1 else 'call'} with an fp32 input, which ran in {outcome}."
        )
    else:
        reason = "no unlisted op gets an fp32 input" if policy.level == "O2" else "it matters only at O2"
        log.info(f"use_promote decides none of this model's calls: {reason}.")
    if policy.level == "O0":
        return
    for key in ("custom_white_list", "custom_black_list"):
        for entry in getattr(policy, key):
            if not op_names.resolve(entry, key) & stats.castable:
                log.warning(
                    f"amp.{key}: {entry!r} matched no call that can be cast, so it has no effect. "
                    "In-place calls, such as ReLU(inplace=True) and +=, are never cast."
                )


def end(training: Training, summary: dict[str, Any]) -> None:
    log.info(
        f"Done: {summary['steps']} steps, {summary['skipped_steps']} skipped, loss scale "
        f"{training.step.scaler.get_scale():g}, {summary['train_images_per_s']:.0f} img/s."
    )
    if heals := summary["heals"]:
        overrides = shell.join(heals[-1]["overrides"])
        log.info(f"Overflow was healed {len(heals)} time(s). To start the next run cured, add: {overrides}")
    if summary["skipped_images"]:
        log.warning(
            f"{summary['skipped_images']} unreadable training image(s) were skipped. train.log names them."
        )
    best = training.progress.best
    if best and not best["val"]:
        log.info(f"There is no validation score. Results are in {training.folder}")
    elif best:
        log.info(
            f"Best: {describe_metrics(best['val'])} (epoch {best['epoch']}, {best['weights']} weights). "
            f"Results are in {training.folder}"
        )
        assessment.announce(summary["assessment"], records=thinned_records(training.folder))
    results.announce_further(summary, training.config, "validation")
