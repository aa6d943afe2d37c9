"""Tells, from what each step showed, when an overflow is more than a loss scale can cure."""

import math
from dataclasses import dataclass, field

INCURABLE_STEPS = 3  # skipped steps that a lower loss scale cannot help, after which a search starts
_HOPELESS_SCALE = 2.0**-4  # Where lowering the scale helps at all, it helps before the scale is this low.
_JUMP = 1.5  # times the usual loss, above which a step's loss counts as raised
_JUMP_STEPS = 8  # raised losses in a row that are suspect
_SHARP_FALL = 3  # skipped steps in a row, each of which lowers the scale, that are suspect


@dataclass
class Symptoms:
    """Saved with a run. It depends only on the steps' outcomes, so that a resumed run decides alike."""

    # The skipped steps of the latest episode: each one's index, loss scale, and whether its loss was finite.
    skipped: list[tuple[int, float, bool]] = field(default_factory=list)
    incurable: int = 0
    # An inf that is hidden, as in x / inf, shows only as a jump in the loss or a sharp fall of the scale.
    usual_loss: float | None = None
    raised_steps: int = 0
    suspect: int | None = None
    # Each search that finds nothing makes the next one wait longer.
    vain_searches: int = 0
    vain_suspicions: int = 0

    def note_skipped(self, step: int, loss: float, scale: float, backs_off: bool) -> None:
        self.skipped.append((step, scale, math.isfinite(loss)))
        self.incurable += not (math.isfinite(loss) and backs_off and scale > _HOPELESS_SCALE)
        # At the start of a run, the scale has some way to fall, so it takes a longer row of skips.
        at_the_start = self.skipped[0][0] == 0 and not self.usual_loss
        row = _SHARP_FALL * (2 if at_the_start else 1) * 2**self.vain_suspicions
        if len(self.skipped) >= row and self.skipped[-row][0] == step - row + 1:
            self.suspect = step

    def note_taken(self, step: int, loss: float, quiet_steps: int) -> None:
        """An episode ends after `quiet_steps` without a skip."""
        if self.skipped and step - self.skipped[-1][0] >= quiet_steps:
            self.skipped, self.incurable, self.vain_searches = [], 0, 0
        if self.usual_loss is None:
            self.usual_loss = loss
        elif loss > _JUMP * self.usual_loss > 0:
            self.raised_steps += 1
            if self.raised_steps >= _JUMP_STEPS * 2**self.vain_suspicions:
                self.suspect = step
        else:
            self.usual_loss, self.raised_steps = 0.8 * self.usual_loss + 0.2 * loss, 0

    @property
    def recur(self) -> bool:
        """Whether enough incurable steps have come to start a search."""
        return self.incurable >= INCURABLE_STEPS * 4**self.vain_searches

    def lost(self) -> list[tuple[int, float, bool]]:
        """The steps to take again after a heal, without the ordinary skips before a non-finite loss."""
        bad_losses = [place for place, (_, _, finite) in enumerate(self.skipped) if not finite]
        return self.skipped[bad_losses[0] :] if 0 < len(bad_losses) >= self.incurable else self.skipped

    def found_nothing(self) -> None:
        self.vain_searches += self.recur
        if self.suspect is not None:
            self.usual_loss, self.raised_steps, self.suspect = None, 0, None
            self.vain_suspicions += 1
