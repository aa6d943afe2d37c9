"""Heals overflow: has the operator found, moves it to fp32, and repeats the skipped steps."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

from trainer import amp
from trainer.config.schema import to_plain
from trainer.engine.callbacks.hook import Hook
from trainer.engine.healing import replay
from trainer.engine.healing.memory import MemoryHealer, Reloading
from trainer.engine.healing.replay import Case, Finding
from trainer.engine.log_window import Outcome
from trainer.engine.symptoms import Symptoms
from trainer.engine.training import Training
from trainer.evaluation import divergence
from trainer.evaluation.tally import Scores
from trainer.reporting.diagnosis import work_kept
from trainer.reporting.metrics_file import thinned_records
from trainer.runtime import shell

log = logging.getLogger(__name__)


class OverflowHealer:
    """With `amp.on_overflow=stop`, and at O0, it only ends a run whose overflow persists."""

    def __init__(self, training: Training, hooks: Sequence[Hook], take_step: MemoryHealer) -> None:
        self.training, self.progress, self.hooks, self.take_step = (
            training,
            training.progress,
            hooks,
            take_step,
        )
        settings = training.config.amp
        self.enabled = settings.on_overflow == "heal" and settings.level != "O0"
        self._last_warning = ""

    def after_steps(self, outcomes: Sequence[Outcome], regular: bool) -> bool:
        """Heals only at a `regular` pause, which a run comes to whether or not it was ever interrupted."""
        if self.enabled:
            for outcome in outcomes:
                self._note(outcome)
        heals = len(self.progress.heals)
        while regular or not self.enabled:
            symptoms, fatal = self.progress.symptoms, self._fatal()
            lost, certain = symptoms.lost(), bool(symptoms.skipped and (symptoms.recur or fatal))
            why_not: str | None = ""
            if certain:
                why_not = self._heal(Case([step for step, _, _ in lost], fatal=bool(fatal)), lost)
            elif symptoms.suspect is not None:
                why_not = self._heal(Case([symptoms.suspect], certain=False), lost)
            if why_not is None:
                continue  # The steps that were taken again may have shown another fault.
            if fatal:
                raise amp.PersistentOverflowError(f"{fatal} {why_not or self._cause()}".strip())
            symptoms.found_nothing()
            if why_not:
                self._warn(f"The run goes on, but its overflow is not healed. {why_not}")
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

    def _note(self, outcome: Outcome) -> None:
        scaler, symptoms = self.training.step.scaler, self.progress.symptoms
        if outcome.skipped:
            symptoms.note_skipped(outcome.step, outcome.loss, outcome.scale, scaler.dynamic)
        else:
            symptoms.note_taken(outcome.step, outcome.loss, scaler.settings.growth_interval)

    def _fatal(self) -> amp.PersistentOverflowError | None:
        scaler = self.training.step.scaler
        try:
            # A run shorter than the scaler's patience fails too, if not one of its steps could be taken.
            scaler.check(min(scaler.settings.patience, self.training.total_steps))
        except amp.PersistentOverflowError as error:
            return error
        return None

    def _cause(self) -> str:
        """What can be said of a persistent overflow without a search."""
        if (blow_up := divergence.blow_up(thinned_records(self.training.folder))) and blow_up.lasts:
            return blow_up.verdict
        in_fp32 = self.training.config.amp.level == "O0"
        return "The run is in fp32, so check optimizer.lr, the model and the data." if in_fp32 else ""

    def _warn(self, message: str) -> None:
        if message != self._last_warning:
            log.warning(f"Step {self.progress.steps}: {message}")
            self._last_warning = message

    def _heal(self, case: Case, lost: list[tuple[int, float, bool]]) -> str | None:
        """None if the run is healed. Otherwise why it is not, if there is anything to say."""
        if not self.enabled:
            return ""
        if len(self.progress.heals) >= (limit := self.training.config.amp.max_heals):
            return f"The run has been healed {limit} time(s), which is amp.max_heals." if case.certain else ""
        finding = replay.search(self.training, case)
        if finding is None:
            return "The overflow did not come back when those batches were run again." if case.certain else ""
        if finding.cure is None:
            return finding.explanation
        before = self.training.config.amp
        self.training.recast(finding.cure)
        self.progress.symptoms = Symptoms(vain_suspicions=self.progress.symptoms.vain_suspicions)
        retaken = self._retake(lost) if lost else 0
        self._record(finding, to_plain(before), retaken)
        return None

    def _retake(self, lost: list[tuple[int, float, bool]]) -> int:
        """Takes the lost steps again, from the loss scale of the first. Returns how many succeeded."""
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
        for step in steps:
            load = functools.partial(self.training.batches_of, [step])
            while True:
                scale = scaler.get_scale()
                with contextlib.closing(Reloading(self.training, load)) as batches:
                    loss = self.take_step(step, batches, min(row, self.progress.steps - 1))[0]
                scaler = self.training.step.scaler  # It is a new one if the step ran out of memory.
                if not (scaler.skipped and scaler.dynamic and scale > 1 and loss.isfinite()):
                    break
            self._note(Outcome(step, float(loss), bool(scaler.skipped), scale))
            still_lost += bool(scaler.skipped)
        scaler.load_state_dict(scaler.state_dict() | {"skipped_steps": others + still_lost})
        return len(steps) - still_lost

    def _record(self, finding: Finding, before: dict[str, Any], retaken: int) -> None:
        progress, now = self.progress, to_plain(self.training.config.amp)
        changed = {key: value for key, value in before.items() if value != now[key]}
        progress.unhealed = changed | progress.unhealed
        earlier = progress.heals[-1]["overrides"] if progress.heals else []
        overrides = list({each.partition("=")[0]: each for each in (*earlier, *finding.overrides)}.values())
        heal = {"step": progress.steps, "module": finding.module, "op": finding.op, "overrides": overrides}
        progress.heals.append(heal | {"low_share": finding.low_share, "retaken_steps": retaken})
        again = f" {retaken} lost step(s) were taken again." if retaken else ""
        log.warning(
            f"Healed at step {progress.steps}. {finding.explanation} {work_kept(finding.low_share)}{again} "
            f"To start the next run this way, add: {shell.join(overrides)}"
        )
        for hook in self.hooks:
            hook.on_heal()
