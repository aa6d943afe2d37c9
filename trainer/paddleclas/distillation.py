"""Converts a DistillationModel: one student and one frozen teacher."""

from dataclasses import dataclass
from typing import Any

from trainer.config.schema import Count
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section
from trainer.paddleclas.models import Model, Replacement, convert_model


@dataclass(frozen=True)
class Roles:
    """The names by which the losses refer to the two models."""

    student: str
    teacher: str


def convert_pair(
    section: Section, replacement: Replacement | None, teacher_run: str | None, draft: Draft
) -> tuple[Model, Roles]:
    section.get("name", str)
    models = dict(section.operators("models"))
    frozen = section.get("freeze_params_list", tuple[bool, ...], ())
    frozen = dict(zip(models, [*frozen, *[False] * len(models)], strict=False))
    student = section.get("infer_model_name", str, "Student")
    if student not in models:
        section.refuse("models", f"none is named {student}, which infer_model_name makes the student")
        section.leave_rest("there is no student")
        return Model(), Roles(student, "Teacher")
    teachers = [name for name in models if name != student]
    if len(teachers) != 1 or frozen[student] or not frozen[teachers[0]]:
        note = "distillation here trains one student from one frozen teacher"
        section.refuse("freeze_params_list", note, cause="distillation without one frozen teacher")
    for name in teachers:
        _teacher(models[name], teacher_run, draft)
    if any(section.get("pretrained_list", tuple[Any, ...], ())):
        section.approximate("pretrained_list", "Paddle weights are not converted, so these are not loaded")
    model = convert_model(models[student], replacement)
    model.classes = section.get("class_num", Count, model.classes)
    section.no_effect("infer_add_softmax", "infer gives probabilities, and export logits")
    return model, Roles(student, teachers[0] if teachers else "Teacher")


def _teacher(section: Section, run: str | None, draft: Draft) -> None:
    name = section.get("name", str, "the teacher")
    if run is None:
        section.refuse(
            None,
            f"the teacher {name} needs its Paddle weights, which are not converted. "
            "Train a teacher here, then add teacher=RUN",
            cause="a teacher with Paddle weights",
        )
    else:
        draft.set("distill", checkpoint=run)
        section.approximate("name", f"the run {run} replaces the teacher {name}, as you asked")
        section.leave_rest("the teacher is a run of ours")
