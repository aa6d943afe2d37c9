"""Per-operator mixed precision for any `nn.Module`, in any training loop."""

from trainer.amp.decoration import auto_cast, decorate
from trainer.amp.mode import collect_operator_stats
from trainer.amp.policy import Policy
from trainer.amp.scaler import LossScaler, PersistentOverflowError
from trainer.amp.stats import OperatorStats
from trainer.amp.tracing import graph_operator_stats
from trainer.config.amp import LossScale

__all__ = [
    "LossScale",
    "LossScaler",
    "OperatorStats",
    "PersistentOverflowError",
    "Policy",
    "auto_cast",
    "collect_operator_stats",
    "decorate",
    "graph_operator_stats",
]
