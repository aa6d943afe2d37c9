"""Converts the Loss section."""

import math
from typing import Any, Literal

from trainer.config.schema import BelowOne, NonNegative
from trainer.paddleclas.distillation import Roles
from trainer.paddleclas.draft import Draft, group_option
from trainer.paddleclas.ledger import Section

Term = dict[str, Any]

_ON_THE_STUDENT = {"DistillationGTCELoss": "CELoss", "DistillationMultiLabelLoss": "MultiLabelLoss"}
_ON_THE_TEACHER = ("DistillationCELoss", "DistillationDMLLoss")


def convert_loss(section: Section, roles: Roles | None, draft: Draft) -> None:
    terms, distilled = [], 0.0
    listed = section.operators("Train")
    for name, settings in listed:
        weight = settings.get("weight", NonNegative, 1.0)
        if not weight:
            settings.no_effect(None, "its weight is 0")
        elif roles and name in _ON_THE_TEACHER:
            _teacher_term(name, settings, roles)
            distilled += weight
        else:
            if roles and name in _ON_THE_STUDENT:
                name = _ON_THE_STUDENT[name]
                _require_logits(settings)
                if roles.student not in settings.get("model_names", tuple[str, ...], ()):
                    settings.refuse("model_names", f"only the student, {roles.student}, is trained here")
            terms.append(_label_term(name, settings, weight, draft))
    if section and not (terms or distilled):
        section.refuse("Train", "give at least one loss with a weight above 0")
    if roles:
        terms = _share_with_teacher(section, terms, distilled, draft)
    _write([term for term in terms if term], draft)
    if section.values.get("Eval") == section.values.get("Train"):
        section.get("Eval", Any)
    else:
        section.no_effect("Eval", "evaluation reports the training loss")


def _label_term(name: str, settings: Section, weight: float, draft: Draft) -> Term:
    match name:
        case "CELoss" | "MixCELoss" | "SoftTargetCrossEntropy" | "GoogLeNetLoss":
            term: Term = {"name": "cross_entropy", "label_smoothing": _smoothing(settings)}
            if settings.get("reduction", Literal["mean", "sum"], "mean") == "sum":
                weight *= _images_in_a_batch(settings, draft)
            mix = draft.get("data", "mix")
            mixes = mix["mixup_alpha"] or mix["cutmix_alpha"]
            if name == "CELoss" and mixes and not term["label_smoothing"]:
                note = "mixed labels are used as given; without epsilon, PaddleClas takes their softmax"
                settings.approximate(None, note)
            if name == "GoogLeNetLoss":
                settings.approximate(None, "only the main head is trained, without the two auxiliary ones")
        case "MultiLabelLoss":
            term = {
                "name": "bce",
                "label_smoothing": _smoothing(settings),
                "sum_classes": settings.get("size_sum", bool, False),
                "weight_by_rarity": settings.get("weight_ratio", bool, False),
            }
        case "MultiLabelAsymmetricLoss":
            term = {
                "name": "asymmetric",
                "gamma_pos": settings.get("gamma_pos", NonNegative, 1.0),
                "gamma_neg": settings.get("gamma_neg", NonNegative, 4.0),
                "margin": settings.get("clip", BelowOne, 0.05),
                "sum_classes": settings.get("reduction", Literal["mean", "sum"], "sum") == "sum",
            }
            weight *= _images_in_a_batch(settings, draft) if term["sum_classes"] else 1
            settings.no_effect("epsilon", "the logarithms need no lower bound here")
            if not settings.get("disable_focal_loss_grad", bool, True):
                settings.refuse("disable_focal_loss_grad", "no gradient flows through the focal weight here")
        case _:
            settings.refuse(None, "this loss has no counterpart", cause=f"the loss {name}")
            return {}
    return term | {"weight": weight}


def _smoothing(settings: Section) -> float:
    epsilon = settings.get("epsilon", float, 0.0)
    if not 0 <= epsilon < 1:
        settings.no_effect("epsilon", "PaddleClas too ignores one that is not between 0 and 1")
        return 0.0
    return epsilon


def _images_in_a_batch(settings: Section, draft: Draft) -> int:
    size = draft.get("train", "batch_size")
    note = f"the sum over a batch is its mean times {size}, in loss.weight; change that with train.batch_size"
    settings.approximate("reduction", note)
    return size


def _require_logits(settings: Section) -> None:
    settings.no_effect("name", "it labels the loss in the log")
    if settings.get("key", str, "logits") != "logits":
        settings.refuse("key", "distillation here reads the class scores, not inner features")


def _teacher_term(name: str, settings: Section, roles: Roles) -> None:
    _require_logits(settings)
    pairs = settings.get("model_name_pairs", tuple[tuple[str, str], ...], ())
    symmetric = name == "DistillationDMLLoss"
    pair = (roles.student, roles.teacher)
    if pairs != (pair,) and not (symmetric and pairs == (pair[::-1],)):
        settings.refuse("model_name_pairs", f"the one pair must be {list(pair)}")
    if symmetric:
        note = "the student learns by the cross-entropy against the teacher, not by a symmetric KL divergence"
        settings.approximate(None, note)
        note = "the teacher's loss is an unweighted mean, on the label loss's scores"
        for key in ("act", "eps", "sum_across_class_dim", "weight_ratio"):
            if key in settings:
                settings.approximate(key, note)


def _share_with_teacher(section: Section, terms: list[Term], distilled: float, draft: Draft) -> list[Term]:
    """Set the teacher's share of the loss, and return the label terms with weights that add up to 1."""
    labelled = sum(term.get("weight", 0) for term in terms)
    total = labelled + distilled or 1.0
    draft.set("distill", weight=distilled / total)
    if not math.isclose(total, 1):
        note = f"the weights add up to 1 here, not to {total:g}; scale optimizer.lr to match"
        section.approximate(None, note)
    return [term | {"weight": term["weight"] / labelled} for term in terms if term]


def _write(terms: list[Term], draft: Draft) -> None:
    if len(terms) == 1:
        (term,) = terms
        automatic = term["name"] == "cross_entropy" and not draft.get("data", "multilabel")
        draft.choose("loss", "auto" if automatic else term["name"])
        draft.set("loss", **{key: value for key, value in term.items() if key != "name"})
    elif terms:
        draft.choose("loss", "sum")
        draft.set("loss", terms=[_shortened(term, draft) for term in terms])


def _shortened(term: Term, draft: Draft) -> Term:
    defaults = group_option(draft.config_dir, "loss", term["name"])
    return {key: value for key, value in term.items() if key == "name" or value != defaults[key]}
