"""`amp.on_overflow=heal`: has a cure sought, puts the run under it, and takes the lost steps again."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer import amp
from trainer.config.schema import to_plain
from trainer.data.loading.batches import Batch
from trainer.engine.callbacks.run import Run
from trainer.engine.step import of_one_step
from trainer.engine.symptoms import Symptoms
from trainer.engine.training import Training
from trainer.evaluation.scoring import Scores
from trainer.reporting.diagnosis import work_kept
from trainer.reporting.run_report import Report
from trainer.runs import checkpoint
from trainer.runtime import shell
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """What a search looks at: training `steps`, or else validation `images` under the named `weights`."""

    steps: Sequence[int] = ()
    images: Sequence[int] = ()
    weights: str = "raw"
    certain: bool = True  # False where only the loss hints at a fault


@dataclass(frozen=True)
class Finding:
    """Without a `cure`, the explanation says why there is none."""

    explanation: str
    cure: amp.Policy | None = None
    module: str = ""
    op: str = ""
    overrides: Sequence[str] = ()
    low_share: float = 0.0


# Every rank calls it, and gets the same answer. None: the fault does not show again.
Search = Callable[[Training, Case], Finding | None]
TakeStep = Callable[[int, Iterator[Batch], int], Any]


class Healer:
    def __init__(self, run: Run, report: Report, search: Search | None, take_step: TakeStep) -> None:
        self.run, self.training, self.report, self.take_step = run, run.training, report, take_step
        settings, self.progress = run.config.amp, run.training.progress
        self.search = search if settings.on_overflow == "heal" and settings.level != "O0" else None
        self._said = ""

    def note(self, step: int, loss: float, skipped: bool, scale: float) -> None:
        scaler, symptoms = self.training.step.scaler, self.progress.symptoms
        if self.search and skipped:
            symptoms.note_skipped(step, loss, scale, scaler.dynamic)
        elif self.search:
            symptoms.note_taken(step, loss, scaler.settings.growth_interval)

    def after_steps(self, regular: bool) -> bool:
        """Whether it healed the run. It raises if the run cannot go on.

        It acts only at a `regular` pause, which a run comes to whether or not it was ever stopped.
        """
        heals = len(self.progress.heals)
        while regular or not self.search:
            symptoms, fatal = self.progress.symptoms, self._fatal()
            lost, certain = symptoms.lost(), bool(symptoms.skipped and (symptoms.recur or fatal))
            why_not: str | None = ""
            if certain:
                why_not = self._heal(Case([step for step, _, _ in lost]), lost)
            elif symptoms.suspect is not None:
                why_not = self._heal(Case([symptoms.suspect], certain=False), lost)
            if why_not is None:
                continue
            if fatal:
                raise amp.PersistentOverflowError(f"{fatal} {why_not}".strip())
            symptoms.found_nothing()
            self._warn(why_not and f"The run goes on, but its overflow is not healed. {why_not}")
            break
        return len(self.progress.heals) > heals

    def after_evaluation(self, scores: dict[str, Scores]) -> bool:
        """Whether it healed the run, which is then to be scored again."""
        for which, each in scores.items():
            if each.overflowed:
                why_not = self._heal(Case(images=each.overflowed, weights=which), [])
                if why_not is None:
                    return True
                count = len(each.overflowed)
                self._warn(f"The output is not finite for {count} validation image(s). {why_not}".strip())
        return False

    def _fatal(self) -> amp.PersistentOverflowError | None:
        scaler = self.training.step.scaler
        try:
            # A run shorter than the scaler's patience fails too, if not one of its steps could be taken.
            scaler.check(min(scaler.settings.patience, self.training.total_steps))
        except amp.PersistentOverflowError as error:
            return error
        return None

    def _warn(self, message: str) -> None:
        if message and message != self._said:
            log.warning(f"Step {self.progress.steps}: {message}")
            self._said = message

    def _heal(self, case: Case, lost: list[tuple[int, float, bool]]) -> str | None:
        """None if the run is healed. Otherwise why it is not, if there is anything to say."""
        if not self.search:
            return ""
        if len(self.progress.heals) >= (limit := self.run.config.amp.max_heals):
            return f"The run has been healed {limit} time(s), which is amp.max_heals." * case.certain
        finding = self.search(self.training, case)
        if finding is None:
            return "The overflow did not come back when those batches were run again." * case.certain
        if finding.cure is None:
            return finding.explanation
        before = self.training.config.amp
        self.training.recast(finding.cure)
        self.progress.symptoms = Symptoms(vain_suspicions=self.progress.symptoms.vain_suspicions)
        retaken = self._retake(lost) if lost else 0
        self._record(finding, to_plain(before), retaken)
        return None

    def _retake(self, lost: list[tuple[int, float, bool]]) -> int:
        """From the loss scale that the first of them had. Returns how many could be taken now."""
        scaler, steps = self.training.step.scaler, [step for step, _, _ in lost]
        others = scaler.skipped_steps - len(lost)
        counts = dict.fromkeys(("good_steps", "bad_steps", "incurable_steps"), 0)
        # A run may have been resumed with a scale that the overflow had already driven down.
        scale = lost[0][1] if lost[0][1] > 1 else scaler.settings.init
        scaler.load_state_dict(scaler.state_dict() | counts | {"scale": scale})
        # Nothing was learnt in the last unbroken row of skips, so those keep their own learning rates.
        row = self.progress.steps
        while row - 1 in steps:
            row -= 1
        still_lost = 0
        with contextlib.closing(self.training.batches_of(steps)) as loaded:
            for step in steps:
                batches = of_one_step(loaded)
                while True:
                    scale = scaler.get_scale()
                    loss = self.take_step(step, iter(batches), min(row, self.progress.steps - 1))[0]
                    if not (scaler.skipped and scaler.dynamic and scale > 1 and loss.isfinite()):
                        break
                self.note(step, float(loss), bool(scaler.skipped), scale)
                still_lost += bool(scaler.skipped)
        scaler.load_state_dict(scaler.state_dict() | {"skipped_steps": others + still_lost})
        return len(steps) - still_lost

    def _record(self, finding: Finding, before: dict[str, Any], retaken: int) -> None:
        progress, now = self.progress, to_plain(self.training.config.amp)
        progress.unhealed = {
            key: value for key, value in before.items() if value != now[key]
        } | progress.unhealed
        earlier = progress.heals[-1]["overrides"] if progress.heals else []
        overrides = list({each.partition("=")[0]: each for each in (*earlier, *finding.overrides)}.values())
        heal = {"step": progress.steps, "module": finding.module, "op": finding.op, "overrides": overrides}
        progress.heals.append(heal | {"low_share": finding.low_share, "retaken_steps": retaken})
        again = f" {retaken} lost step(s) were taken again." * bool(retaken)
        log.warning(
            f"Healed at step {progress.steps}. {finding.explanation} {work_kept(finding.low_share)}{again} "
            f"To start the next run this way, add: {shell.join(overrides)}"
        )
        self.report.healed(progress.heals, self.training.step.scaler.skipped_steps)
        self.report.settings(self.training.settings())
        if progress.best and self.run.rank == 0:
            with contextlib.suppress(UserError):  # A missing or damaged one is named when it is needed.
                path = checkpoint.path_in(self.run.folder, "best")
                best = checkpoint.load(str(path), "best", sections=checkpoint.SECTIONS)
                best.config = dataclasses.replace(best.config, amp=self.training.config.amp)
                best.state["heals"] = progress.heals
                best.save(path)
