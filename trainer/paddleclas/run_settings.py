"""Converts the sections Global, AMP and EMA."""

from trainer.config.schema import Between, Count, Natural, Positive
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section

_NO_EFFECT = {
    "output_dir": "each run gets a new folder under outputs/, unless you add output_dir=DIR",
    "save_interval": "a run keeps its last and its best checkpoint",
    "start_eval_epoch": "evaluation starts with the first epoch",
    "image_shape": "the transforms and the data decide the shape",
    "image_channel": "the transforms and the data decide the shape",
    "use_multilabel": "the data set says whether it is multi-label",
    "use_visualdl": "there is no VisualDL; train.tensorboard=true writes curves",
    "use_dali": "there is no DALI",
    "to_static": "there is no static graph; train.compile=true compiles the model",
    "save_inference_dir": "it is for the export command",
    "export_for_fd": "it is for the export command",
    "uniform_output_enabled": "a run folder has one layout",
    "infer_imgs": "it is for the infer command",
    "log_ranks": "the first rank writes the log",
}
_PROMOTE_IS_IGNORED = (
    "PaddleClas itself ignores use_promote on Paddle 2.6 and later, where it always promotes"
)


def convert_global(section: Section, draft: Draft) -> None:
    epochs = section.need("epochs", Count, 1)
    draft.set(
        "train",
        epochs=epochs,
        accumulate=section.get("update_freq", Count, 1),
        log_every=section.get("print_batch_step", Count, draft.get("train", "log_every")),
    )
    draft.set("", seed=section.get("seed", Natural, 0))
    draft.set("eval", every=section.get("eval_interval", Count, 1))
    if not section.get("eval_during_train", bool, True):
        draft.set("eval", every=epochs)
        section.approximate("eval_during_train", "the run still evaluates once, at its end", minor=True)
    device = section.get("device", str, "gpu")
    if device == "cpu":
        draft.set("", device="cpu")
    elif device != "gpu":
        section.approximate("device", f"the run takes the accelerator that torch finds, not {device}")
    for key, note in _NO_EFFECT.items():
        section.no_effect(key, note)

    if (mode := section.get("eval_mode", str, "classification")) != "classification":
        note = f"{mode} is not classification, which is all that is trained here"
        section.refuse("eval_mode", note, cause=f"eval_mode {mode}")
    if mode := section.get("train_mode", str):
        note = f"the training loop {mode!r} has no counterpart"
        section.refuse("train_mode", note, cause=f"train_mode {mode}")
    if section.get("iter_per_epoch", Natural):
        section.refuse("iter_per_epoch", "an epoch here is one pass over the data; see train.max_steps")


def convert_amp(section: Section, draft: Draft) -> None:
    if not section or not section.get("use_amp", bool, True):
        draft.set("amp", level="O0")
        section.no_effect("use_promote", f"use_amp is false. {_PROMOTE_IS_IGNORED}")
        section.leave_rest("use_amp is false")
        return
    level = section.get("level", str, "O1")
    if level not in ("O1", "O2"):
        section.notice("level", f"PaddleClas trains at O1 when given {level}, and so does this config")
        level = "O1"
    promote = section.get("use_promote", bool, False)
    scale = {
        "init": section.get("scale_loss", Positive, 1.0),
        "dynamic": section.get("use_dynamic_loss_scaling", bool, False),
    }
    draft.set("amp", level=level, dtype="float16", use_promote=promote, loss_scale=scale)
    consequence = "" if promote else ". It is honoured here, at O2: amp.use_promote=true repeats such a run"
    section.notice("use_promote", _PROMOTE_IS_IGNORED + consequence)
    if not section.get("use_fp16_test", bool, False) and level == "O1":
        note = "a run evaluates in its training precision; the eval command scores it in any"
        section.approximate("use_fp16_test", note, minor=True)


def convert_ema(section: Section, draft: Draft) -> None:
    draft.set("train", ema_decay=section.get("decay", Between, 0.9999), ema_warmup=False)
