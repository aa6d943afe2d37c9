"""Converts the Optimizer section, apart from its schedule."""

import glob

from trainer.config.schema import BelowOne, NonNegative, Positive
from trainer.paddleclas.architecture_options import parameter_name_parts
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section
from trainer.paddleclas.models import Model


def convert_optimizer(section: Section, model: Model, draft: Draft) -> None:
    name = section.need("name", str, "Momentum")
    decay = _weight_decay(section, name)
    match name:
        case "Momentum" | "SGD":
            draft.choose("optimizer", "momentum")
            draft.set("optimizer", momentum=section.get("momentum", BelowOne, 0.9) if name != "SGD" else 0.0)
            draft.set("optimizer", nesterov=section.get("use_nesterov", bool, False))
            section.no_effect("use_multi_tensor", "updates are always fused")
        case "AdamW" | "Adam":
            betas = section.get("beta1", BelowOne, 0.9), section.get("beta2", BelowOne, 0.999)
            draft.set("optimizer", betas=betas, eps=section.get("epsilon", Positive, 1e-8))
            if name == "Adam" and decay:
                way_out = "For decoupled decay, add -o Optimizer.name=AdamW"
                note = f"Adam with L2 decay has no counterpart. {way_out}"
                section.refuse("name", note, cause="Adam with L2 decay")
        case "RMSProp":
            draft.choose("optimizer", "rmsprop")
            draft.set(
                "optimizer",
                rho=section.get("rho", BelowOne, 0.95),
                eps=section.get("epsilon", Positive, 1e-6),
                momentum=section.get("momentum", BelowOne, 0.0),
            )
        case _:
            note = f"{name} has no counterpart. There are Momentum, SGD, AdamW, Adam and RMSProp"
            section.refuse("name", note, cause=f"the optimizer {name}")
    draft.set(
        "optimizer",
        weight_decay=decay,
        clip_tensor_norm=section.get("clip_norm", Positive),
        lr_multipliers=model.lr_multipliers,
    )
    section.no_effect("clip_grad", "PaddleClas never reads it either; optimizer.clip_norm clips here")
    section.no_effect("multi_precision", "16-bit weights always have fp32 masters")
    if decay:
        _exemptions(section, name, model, draft)
    else:
        section.no_effect("no_weight_decay_name", "there is no weight decay")
        section.no_effect("one_dim_param_no_weight_decay", "there is no weight decay")


def _weight_decay(section: Section, name: str) -> float:
    if not (regularizer := section.child("regularizer")):
        if name == "AdamW" and "weight_decay" not in section:
            section.notice("weight_decay", "it is not given, so it is Paddle's default, 0.01")
        return section.get("weight_decay", NonNegative, 0.01 if name == "AdamW" else 0.0)
    section.no_effect("weight_decay", "the regularizer replaces it, as in PaddleClas")
    if (kind := regularizer.need("name", str, "L2")) != "L2":
        regularizer.refuse("name", f"the regularizer {kind} has no counterpart; there is only L2")
    elif name == "AdamW":
        regularizer.approximate(None, "AdamW applies it as decoupled weight decay")
    return regularizer.get("coeff", NonNegative, 0.0)


def _exemptions(section: Section, name: str, model: Model, draft: Draft) -> None:
    exempt = section.get("one_dim_param_no_weight_decay", bool, False)
    words = section.get("no_weight_decay_name", str, "").split()
    if exempt and name == "Momentum" and not words:
        note = "PaddleClas's Momentum too ignores it, unless no_weight_decay_name names something"
        section.no_effect("one_dim_param_no_weight_decay", note)
        exempt = False
    # A model's own regularizers override the optimizer's L2, but not AdamW's decoupled decay.
    patterns = [] if name == "AdamW" else list(model.no_l2)
    for word in words:
        if not (exempt and word == ".bias"):
            parts = parameter_name_parts(model.architecture, word)
            patterns += [f"*{glob.escape(part)}*" for part in parts]
    draft.set(
        "optimizer", decay_norms_and_biases=not exempt, no_decay_if_present=list(dict.fromkeys(patterns))
    )
