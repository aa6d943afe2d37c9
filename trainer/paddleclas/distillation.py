"""Converts a DistillationModel: one student and one frozen teacher."""

from dataclasses import dataclass

from trainer.config.schema import Count
from trainer.models.paddleclas import catalogue
from trainer.paddleclas import weights
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section, dotted
from trainer.paddleclas.models import Model, Replacement, carried_weights, convert_model


@dataclass(frozen=True)
class Roles:
    """The names by which the losses refer to the two models."""

    student: str
    teacher: str


def convert_pair(
    section: Section,
    replacement: Replacement | None,
    teacher_run: str | None,
    draft: Draft,
    whole: str | None,
) -> tuple[Model, Roles]:
    """The student, and both models' names. `whole` is a file that holds the weights of both."""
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
    listed = dict(zip(models, section.get("pretrained_list", tuple[str | None, ...], ()), strict=False))
    for name in teachers:
        _teacher(models[name], teacher_run, listed.get(name), whole, draft)
    own = listed.get(student)
    model = convert_model(models[student], replacement, with_weights=not (whole or own))
    if (whole or own) and models[student].values.get("pretrained"):
        models[student].no_effect("pretrained", "other weights that the config names replace these")
    if own and not whole:
        model.weights = carried_weights(section, "pretrained_list", own, model)
    model.classes = section.get("class_num", Count, model.classes)
    section.no_effect("use_ssld", "PaddleClas too reads it only beside a model's name")
    section.no_effect("infer_add_softmax", "infer gives probabilities, and export logits")
    return model, Roles(student, teachers[0] if teachers else "Teacher")


def _teacher(section: Section, run: str | None, listed: str | None, whole: str | None, draft: Draft) -> None:
    name = section.get("name", str, "the teacher")
    if run is not None:
        draft.set("distill", checkpoint=run)
        section.approximate("name", f"the run {run} replaces the teacher {name}, as you asked")
        section.leave_rest("the teacher is a run of ours")
        return
    if not catalogue.is_exact(name):
        way_out = "Train a teacher here, then add teacher=RUN"
        note = f"the teacher {name} is not among the architectures that take Paddle weights. {way_out}"
        section.refuse(None, note, cause="a teacher of an architecture that takes no Paddle weights")
        return
    own = weights.named_by(section, name)
    if not (given := whole or listed or own):
        key = dotted((*section.place, "pretrained"))
        note = f"the teacher {name} has no weights. Add -o {key}=FILE, or teacher=RUN for a run of ours"
        section.refuse(None, note, cause="a teacher without weights")
        return
    model = convert_model(section, None, with_weights=False)
    if not (path := weights.local_file(section, "pretrained", given)):
        path = weights.file_name(given)
        note = f"download {given} to the folder that you train in, or add distill.model.pretrained=FILE"
        if given == own and section.values.get("pretrained") is True and model.classes not in (None, 1000):
            note += ". Those weights are for ImageNet's classes: a teacher must be fine-tuned on yours first"
        section.approximate("pretrained", f"the teacher's weights are not fetched for you: {note}")
    args = {"args": model.args} if model.args else {}
    draft.set("distill", model={"source": "paddleclas", "name": name, "pretrained": path, **args})


def normalise_teacher_like_student(draft: Draft) -> None:
    """In PaddleClas, the teacher sees the images as they are normalised for the student."""
    mean, std = draft.get("data", "mean"), draft.get("data", "std")
    if mean or catalogue.statistics(draft.get("distill", "model")["name"]) != catalogue.IMAGENET:
        draft.set("distill", mean=mean or catalogue.IMAGENET[0], std=std or catalogue.IMAGENET[1])
