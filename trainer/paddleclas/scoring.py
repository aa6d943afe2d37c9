"""Converts the sections Metric and Infer, which cannot change what is learnt."""

import dataclasses
from pathlib import Path

from trainer.config.schema import Count, Fraction
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Ledger, Section
from trainer.paddleclas.transforms import Chain, convert_chain

_TOP_K = ("TopkAcc", "DistillationTopkAcc", "GoogLeNetTopkAcc")
_PLAIN_OUTPUTS = ("Topk", "MultiLabelThreshOutput", "DistillationPostProcess")


def convert_metrics(section: Section, draft: Draft) -> None:
    section.no_effect("Train", "training reports its loss, and evaluation the metrics")
    multilabel = draft.get("data", "multilabel")
    ranks: list[int] = []
    for index, (name, settings) in enumerate(section.operators("Eval")):
        if name in _TOP_K and not multilabel:
            listed = settings.get("topk", Count | tuple[Count, ...], (1, 5))
            ranks += [listed] if isinstance(listed, int) else listed
            if index == 0 and ranks and ranks[0] != 1:
                draft.set("eval", monitor=f"top{ranks[0]}")
        elif name != "MultiLabelMAP" or not multilabel:
            instead = "map and f1 are" if multilabel else "top-k accuracy is"
            monitor = "map" if multilabel else "top1"
            choice = f", and {monitor} picks the best checkpoint" if index == 0 else ""
            settings.approximate(None, f"it is not computed; {instead}{choice}")
        settings.leave_rest("the metrics here take no settings")
    further = [f"top{rank}" for rank in dict.fromkeys(ranks) if rank != 1]
    if ranks and further != ["top5"]:
        draft.set("eval", metrics=further or ["top1"])
    section.leave_rest("only Metric.Eval is computed")


def convert_infer(section: Section, evaluation: Chain, draft: Draft) -> list[str]:
    """The arguments of the infer command that does what this section asks for."""
    if not section:
        return []
    arguments = [f"input={section.get('infer_imgs', str, 'IMAGES')}"]
    if size := section.get("batch_size", Count):
        arguments.append(f"batch_size={size}")
    # A transform that only inference uses must not refuse the config, so a throwaway ledger records these.
    own = convert_chain(Section(Ledger(), section.values), "transforms", training=False)
    if dataclasses.replace(own, bgr=evaluation.bgr) == evaluation:
        section.no_effect("transforms", "infer uses those of evaluation, which are the same")
    elif "transforms" in section:
        section.approximate("transforms", "infer uses those of evaluation, which differ", minor=True)

    output = section.child("PostProcess")
    if (name := output.get("name", str, "Topk")) not in _PLAIN_OUTPUTS:
        output.approximate("name", f"infer lists classes with their scores, without the rules of {name}")
    if top_k := output.get("topk", Count):
        arguments.append(f"top_k={top_k}")
    if name == "MultiLabelThreshOutput":
        arguments.append(f"threshold={output.get('threshold', Fraction, 0.5)}")
    if names := output.get("class_id_map_file", str):
        _class_names(output, names, draft)
    output.leave_rest("infer lists classes with their scores")
    section.leave_rest("the infer command has no such setting")
    return arguments


def _class_names(output: Section, names: str, draft: Draft) -> None:
    """Use the file of class names only if it fits: PaddleClas trains despite a wrong one, and we do not."""
    try:
        count = sum(bool(line.strip()) for line in Path(names).read_bytes().splitlines())
    except (OSError, ValueError):
        output.no_effect(
            "class_id_map_file", f"{names} was not found; data.class_names=FILE names the classes"
        )
        return
    if draft.get("data", "num_classes") in (None, count):
        draft.set("data", class_names=names)
    else:
        output.no_effect("class_id_map_file", f"{names} has {count} names, which is not Arch.class_num")
