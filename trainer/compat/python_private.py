"""The private names of Python that we use."""

import os
import sys
from typing import Any

# `os.environ.get` raises and catches twice for a missing name, which is a tenth of a small loss's time.
raw_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
frame_above = sys._getframe
