"""What a check of the labels found, for each image that could be read."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.data.checking.inspection import Place


class LabelDoubts(NamedTuple):
    model: str
    places: list[Place]
    groups: np.ndarray
    doubt: Tensor
    suggested: Tensor
    is_suspect: Tensor

    def ranked(self) -> list[int]:
        """Rows of these fields: the suspects from the most doubtful down, and then the others likewise."""
        return np.lexsort((-self.doubt.numpy(), ~self.is_suspect.numpy())).tolist()
