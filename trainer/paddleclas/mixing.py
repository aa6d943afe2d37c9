"""Converts batch_transform_ops."""

from trainer.config.data import Mix
from trainer.config.schema import Fraction, NonNegative, Positive
from trainer.paddleclas.ledger import Section

_DEFAULT_ALPHAS = {"MixupOperator": 1.0, "CutmixOperator": 0.2}


def convert_mix(dataset: Section) -> Mix:
    mixes: list[Mix] = []
    for name, settings in dataset.operators("batch_transform_ops"):
        if mixes:
            settings.refuse(None, "a batch is mixed once here. Choose among operators with an OpSampler")
        elif name == "OpSampler":
            mixes.append(_sampled(settings))
        elif name == "MixupCutmixHybrid":
            mixes.append(_hybrid(settings))
        else:
            alpha = _alpha(name, settings)
            mixes.append(Mix(cutmix_alpha=alpha) if name == "CutmixOperator" else Mix(mixup_alpha=alpha))
    return mixes[0] if mixes else Mix()


def _alpha(name: str, settings: Section) -> float:
    if name not in _DEFAULT_ALPHAS:
        settings.refuse(None, "this batch operator has no counterpart", cause=f"the batch operator {name}")
        return 0.0
    settings.no_effect("class_num", "PaddleClas too takes it from Arch")
    return settings.get("alpha", Positive, _DEFAULT_ALPHAS[name])


def _sampled(sampler: Section) -> Mix:
    alphas, shares = {}, {}
    for name in sampler.values:
        settings = sampler.child(name)
        if (share := settings.get("prob", Fraction, 0.0)) or name not in _DEFAULT_ALPHAS:
            alphas[name], shares[name] = _alpha(name, settings), share
        else:
            settings.no_effect(None, "its probability is 0")
    total = round(sum(shares.values()), 9)
    if total > 1:
        sampler.refuse_value(None, f"the probabilities add up to {total:g}, above 1")
    return Mix(
        mixup_alpha=alphas.get("MixupOperator", 0.0),
        cutmix_alpha=alphas.get("CutmixOperator", 0.0),
        p=min(1.0, total or 1.0),
        cutmix_share=round(shares.get("CutmixOperator", 0) / total, 9) if len(shares) > 1 and total else 0.5,
    )


def _hybrid(settings: Section) -> Mix:
    if settings.get("mode", str, "batch") != "batch":
        settings.approximate("mode", "one draw holds for a whole batch")
    if not settings.get("correct_lam", bool, True):
        settings.approximate("correct_lam", "labels always follow the area that was pasted")
    if smoothing := settings.get("label_smoothing", Fraction, 0.1):
        note = f"mixing does not smooth the labels; add loss.label_smoothing={smoothing:g} for that"
        settings.approximate("label_smoothing", note)
    for key in ("num_classes", "class_num"):
        settings.no_effect(key, "the number of classes comes from Arch or the data")
    return Mix(
        mixup_alpha=settings.get("mixup_alpha", NonNegative, 1.0),
        cutmix_alpha=settings.get("cutmix_alpha", NonNegative, 0.0),
        p=settings.get("prob", Fraction, 1.0),
        cutmix_share=settings.get("switch_prob", Fraction, 0.5),
    )
