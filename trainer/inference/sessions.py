"""Runs ONNX models on this machine's CPU."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch

_ROUNDS = 9
_SECONDS_A_ROUND = 0.1


def open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: it warns of each 16-bit constant that it cannot fold.
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep the cores busy between two calls, while other work needs them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def latencies(paths: Sequence[Path], images: np.ndarray) -> list[float]:
    """Each file's median seconds for a batch. The files take turns, to share the machine's noise."""
    sessions = [open_session(path) for path in paths]
    samples: list[list[float]] = [[] for _ in paths]
    for _ in range(_ROUNDS):
        for session, seconds in zip(sessions, samples, strict=True):
            end = time.perf_counter() + _SECONDS_A_ROUND
            session.run(None, {"images": images})  # Untimed: the caches hold the other file's weights.
            for _ in range(50):
                start = time.perf_counter()
                session.run(None, {"images": images})
                seconds.append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return [statistics.median(seconds) for seconds in samples]
