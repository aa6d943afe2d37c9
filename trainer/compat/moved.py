"""Keeps released modules importing, and their pickles loading, from the places that they had."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Below `trainer`. A module that was split names each of its heirs.
MOVED = {
    "config.recipe": "config.losses config.optimizers config.schedules",
    "data.batches": "data.loading.batches",
    "data.class_names": "data.readers.class_names",
    "data.device_stage": "data.transforms.device_stage",
    "data.fast_crop": "data.transforms.fast_crop",
    "data.folder": "data.readers.folder",
    "data.list_index": "data.readers.list_index",
    "data.list_lines": "data.readers.list_lines",
    "data.lists": "data.readers.lists",
    "data.masks": "data.transforms.masks",
    "data.order": "data.loading.order",
    "data.pipeline": "data.transforms.pipeline",
    "data.prefetch": "data.loading.prefetch",
    "data.public": "data.readers.public",
    "data.unreadable": "data.loading.unreadable",
    "device": "runtime.device",
    "engine.checkpoint": "runs.checkpoint",
    "engine.evaluation": "evaluation.scoring",
    "engine.exporting": "inference.exporting",
    "engine.inference": "inference.predictions",
    "engine.interrupts": "runtime.interrupts",
    "engine.parts": "engine.build",
    "engine.profiling": "engine.callbacks.profiling",
    "engine.resuming": "runs.resuming",
    "engine.run_folder": "runs.run_folder",
    "errors": "runtime.errors",
    "kernels.bce_portable": "kernels.losses.bce_portable",
    "kernels.bce_triton": "kernels.losses.bce_triton",
    "kernels.bundle": "kernels.optimizers.bundle",
    "kernels.cross_entropy_portable": "kernels.losses.cross_entropy_portable",
    "kernels.cross_entropy_triton": "kernels.losses.cross_entropy_triton",
    "kernels.loss_ops": "kernels.losses.loss_ops",
    "kernels.update": "kernels.optimizers.update",
    "kernels.update_cpu": "kernels.optimizers.update_cpu",
    "kernels.update_portable": "kernels.optimizers.update_portable",
    "kernels.update_triton": "kernels.optimizers.update_triton",
    "patterns": "config.patterns",
    "processes": "runtime.processes",
    "reporting.files": "runtime.files reporting.spreadsheets",
    "text_files": "runtime.text_files",
}


class Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports each name of `table` as the modules that it lists."""

    def __init__(self, table: dict[str, list[str]]) -> None:
        self.table = table

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.table else None

    def exec_module(self, module: ModuleType) -> None:
        heirs = [importlib.import_module(name) for name in self.table[module.__name__]]
        if len(heirs) == 1:
            sys.modules[module.__name__] = heirs[0]  # The import returns whatever stands here.
            return
        for heir in heirs:
            vars(module).update({name: value for name, value in vars(heir).items() if name[:2] != "__"})


def install() -> None:
    table = {f"trainer.{old}": [f"trainer.{name}" for name in new.split()] for old, new in MOVED.items()}
    # First, so that a file which an upgrade left behind cannot stand in for its heir.
    sys.meta_path.insert(0, Aliases(table))
