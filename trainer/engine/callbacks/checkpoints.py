"""Saves the checkpoint from which a run can resume."""

from trainer.engine.callbacks.hook import Hook
from trainer.engine.callbacks.user import UserCallbacks
from trainer.engine.training import Training
from trainer.runs.folders import WEIGHTS_FILE
from trainer.runtime.files import remove


class Checkpoints(Hook):
    """It comes after the other hooks, so that it saves the state that they have reached."""

    def __init__(self, training: Training, users: UserCallbacks) -> None:
        self.training, self.users = training, users

    def on_pause(self) -> None:
        if self.training.live.save_due:
            self._save()

    def on_finish(self) -> None:
        """A finished run may have been resumed just for other `eval` keys, which a later resume keeps."""
        if self.training.live.has_unsaved_scoring:
            self._save()

    def _save(self) -> None:
        training, live = self.training, self.training.live
        last = training.last_checkpoint()
        self.users.add_state_to(last)
        training.save(last, "last")
        if training.world.leads and training.progress.steps > live.saved_step:
            # If a finished run is being extended, its final weights are now out of date.
            remove(training.folder / WEIGHTS_FILE)
        live.saved_step, live.has_unsaved_scoring = training.progress.steps, False
