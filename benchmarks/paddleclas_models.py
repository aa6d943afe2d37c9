"""Builds the counterpart of every PaddleClas architecture, and compares it with the published size."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.model import LibraryModel
from trainer.config.patterns import select
from trainer.models.factory import logits_of
from trainer.models.paddleclas.catalogue import Row, is_exact, rows
from trainer.optim.groups import is_norm_layer
from trainer.paddleclas.architecture_options import Option, translate_option
from trainer.runtime.errors import first_line

CLASSES = 7
BATCH = 2

# Arch keys as configs give them. Each model is built with all those that its family accepts.
OPTIONS: list[tuple[str, Any]] = [
    ("drop_rate", 0.1),
    ("drop_path_rate", 0.1),
    ("attn_drop_rate", 0.1),
    ("attn_drop", 0.1),
    ("dropout_prob", 0.1),
    ("dropout_ratio", 0.1),
    ("class_expand", 512),
    ("head_init_scale", 0.001),
    ("layer_scale_init_value", "1e-5"),
    ("lr_mult_list", [0.1, 0.2, 0.3, 0.4, 0.5]),
    ("lr_mult_list", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ("override_params", {"batch_norm_momentum": 0.9, "batch_norm_epsilon": "1e-5", "drop_connect_rate": 0.1}),
]


def build(counterpart: LibraryModel, classes: int, size: int, options: Iterable[Option] = ()) -> nn.Module:
    """On the meta device, which checks every shape and needs no memory."""
    args = counterpart.args | {name: value for option in options for name, value in option.args.items()}
    with torch.device("meta"):
        return replace(counterpart, args=args).build(classes, 3, (size, size))


def counterpart_of(name: str) -> LibraryModel:
    row = rows()[name]
    name = name if row.source == "paddleclas" else row.library_name
    return LibraryModel(source=row.source, name=name, args=row.args)


def as_imported(name: str) -> LibraryModel:
    return LibraryModel(source="paddleclas", name=name) if is_exact(name) else counterpart_of(name)


def _total(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _parameters(model: nn.Module) -> int:
    return _total(model.parameters())


def _statistics(model: nn.Module) -> int:
    return _total(buffer for name, buffer in model.named_buffers() if ".running_" in name)


def _layers(model: nn.Module) -> int:
    return _total(p for name, p in model.named_parameters() if name.endswith((".weight", ".bias")))


def _qkv(model: nn.Module) -> int:
    return _total(p for name, p in model.named_parameters() if ".qkv." in name)


def _fused(model: nn.Module) -> int:
    """Each block becomes its 3x3 convolution with a bias."""
    kernels = [p for name, p in model.named_parameters() if name.endswith("conv_kxk.conv.weight")]
    return _total(kernels) + sum(map(len, kernels)) + _parameters(model.get_submodule("head"))


COUNTS: dict[str, Callable[[nn.Module], int]] = {
    "parameters": _parameters,
    "statistics": lambda model: _parameters(model) + _statistics(model),
    "layers": lambda model: _layers(model) + _statistics(model),
    "without_qkv": lambda model: _layers(model) - _qkv(model),
    "fused": _fused,
    "wrongly": _parameters,
}


def count_problems(row: Row, model: nn.Module) -> Iterator[str]:
    millions = COUNTS[row.counted](model) / 1e6
    if _parameters(model) != row.parameters:
        yield f"it has {_parameters(model)} parameters, not {row.parameters}"
    if row.published_millions and not row.difference and row.counted != "wrongly":
        # A whole unit of the last digit, as some figures were cut off and not rounded.
        last_digit = 10.0 ** -len(row.published_millions.partition(".")[2])
        if abs(millions - float(row.published_millions)) >= last_digit:
            yield f"it counts {millions:.4f} million, but {row.published_millions} are published"


def training_problems(name: str, row: Row) -> Iterator[str]:
    options = [translate_option(name, key, value) for key, value in OPTIONS]
    model = build(as_imported(name), CLASSES, row.size, options).train()
    logits = logits_of(model(torch.empty(BATCH, 3, row.size, row.size, device="meta")))
    if logits.shape != (BATCH, CLASSES):
        yield f"its output has the shape {list(logits.shape)}"

    parameters = dict(model.named_parameters())
    for multipliers in (row.lr_multipliers.items(), *(option.lr_multipliers for option in options)):
        select(
            parameters, [glob for glob, _ in multipliers], "lr_multipliers"
        )  # Raises if one matches nothing.
    exempt = select(parameters, row.no_l2, "no_l2")
    norms = {key for key in parameters if is_norm_layer(model.get_submodule(key.rpartition(".")[0]))}
    if exempt & norms:
        if missed := norms - exempt:
            yield f"no_l2 misses {min(missed)}"
        if weights := [key for key in exempt if parameters[key].dim() > 1]:
            yield f"no_l2 matches {min(weights)}"


def check(name: str) -> tuple[float, list[str]]:
    """Its millions of parameters, counted as PaddleClas did, and what is wrong with it."""
    row = rows()[name]
    model = build(counterpart_of(name), 1000, row.size)
    return COUNTS[row.counted](model) / 1e6, [*count_problems(row, model), *training_problems(name, row)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=list(rows()), help="such as ResNet50_vd")
    chosen, failures = parser.parse_args().architectures, 0
    if unknown := set(chosen) - set(rows()):
        parser.error(f"no counterpart is listed for {', '.join(sorted(unknown))}")
    print(f"{'PaddleClas':45}{'counterpart':36}{'published':>10}{'ours':>10}  {'counted':13}match")
    for name in chosen:
        row = rows()[name]
        try:
            millions, problems = check(name)
        except Exception as error:
            millions, problems = float("nan"), [first_line(error)]
        print(
            f"{name:45}{row.library_name:36}{row.published_millions or '-':>10}"
            f"{millions:10.3f}  {row.counted:13}{'exact' if is_exact(name) else 'near'}"
        )
        print("".join(f"    {problem}\n" for problem in problems), end="", flush=True)
        failures += bool(problems)
    near = sum(not is_exact(name) for name in chosen)
    print(f"{len(chosen) - failures} of {len(chosen)} architectures pass. {near} are near matches.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
