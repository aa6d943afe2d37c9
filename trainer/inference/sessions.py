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


def open_session(model: Path | bytes, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: it warns of each 16-bit constant that it cannot fold.
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Its threads would otherwise keep the cores busy between two calls, while other work needs them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def latencies(
    paths: Sequence[Path | bytes], images: np.ndarray, threads: int | None = None, rounds: int = _ROUNDS
) -> list[float]:
    """Each file's median seconds for one input. The files take turns, to share the machine's noise."""
    sessions = [open_session(path, threads) for path in paths]
    samples: list[list[float]] = [[] for _ in paths]
    for _ in range(rounds):
        for session, seconds in zip(sessions, samples, strict=True):
            end, given = time.perf_counter() + _SECONDS_A_ROUND, {session.get_inputs()[0].name: images}
            session.run(None, given)  # Untimed: the caches hold the other file's weights.
            for _ in range(50):
                start = time.perf_counter()
                session.run(None, given)
                seconds.append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return [statistics.median(seconds) for seconds in samples]
