"""Compares each kernel, reached through the public functions, with float64 arithmetic on the CPU."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import amp, optim
from trainer import losses as our_losses
from trainer.commands.check_device.jobs import CheckFailedError, require
from trainer.commands.check_device.machine import low_dtypes
from trainer.kernels import first_use
from trainer.kernels.cpu import choice
from trainer.kernels.cpu.geometry import LAYOUT
from trainer.runtime import device as hardware

_FP32_ERROR = 3e-5  # what long sums in fp32 may lose, as a share of the largest result
_TORCH_ROUNDINGS = 4  # torch's own 16-bit kernels also round values along the way.
_IMAGES = (3, 24, 33, 31)  # large enough for every C kernel, and no multiple of a tile


class _Cases:
    """Runs every case, so that one wrong kernel does not hide another."""

    def __init__(self, device: torch.device) -> None:
        self.backend, self.count, self.problems = hardware.kernel_backend(device), 0, list[str]()
        hardware.resolve(str(device))  # Triton launches on the current GPU.
        torch.set_num_threads(max(2, torch.get_num_threads()))  # The C kernels must share out their work.
        torch.manual_seed(0)

    @contextlib.contextmanager
    def case(self, name: str, dtype: torch.dtype, kernels: Sequence[str]) -> Iterator[None]:
        """The block must reach the `kernels`, each named by a part of its key in `first_use.verdicts`."""
        self.count += 1
        first_use.verdicts.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", first_use.KernelFallbackWarning)
                yield
            reached = str([key for key, trusted in first_use.verdicts.items() if trusted])
            for kernel in kernels if self.backend != "portable" else ():
                require(kernel in reached, f"the fast {kernel} kernel did not run.")
        except (CheckFailedError, first_use.KernelFallbackWarning) as problem:
            self.problems.append(f"{name} in {dtype}: {problem}")

    def verdict(self, backends: Sequence[str] = ("cpu", "triton")) -> str:
        require(not self.problems, "\n".join(self.problems))
        whose = {"cpu": "the C kernels", "triton": "the Triton kernels"}
        ran = whose[self.backend] if self.backend in backends else "torch's own operators"
        return f"{self.count} cases agree with float64, on {ran}."


def _require_near(what: str, actual: Tensor, exact: Tensor, share: float = _FP32_ERROR) -> None:
    """Allows one rounding to the dtype of `actual`, and an error of this `share` of the largest value."""
    limits, exact = torch.finfo(actual.dtype), exact.detach()
    error = (actual.detach().cpu().double() - exact).abs()
    allowed = limits.eps * (exact.abs() + limits.smallest_normal) + share * exact.abs().max()
    require((error <= allowed).all(), f"{what} is off by {float(error.max()):.3g}.")


def _compare(
    ours: Callable[..., Tensor],
    exact: Callable[..., Tensor],
    operands: Sequence[Tensor],
    device: torch.device,
    share: float = _FP32_ERROR,
) -> None:
    """Compares the results, and the gradients of the operands that require one."""

    def results(function: Callable[..., Tensor], given: list[Tensor]) -> list[Tensor]:
        result = function(*given)
        # These slopes are exact in 16 bits, and so are their sums of a few.
        slopes = torch.randint(1, 9, result.shape, generator=torch.Generator().manual_seed(0)) - 4.5
        wanted = [each for each in given if each.requires_grad]
        return [result, *torch.autograd.grad(result, wanted, slopes.to(result))]

    actual = results(ours, [each.to(device) for each in operands])
    expected = results(exact, [each.double() if each.is_floating_point() else each for each in operands])
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        _require_near(f"gradient {index}" if index else "the result", *pair, share)


def _dtypes(device: torch.device) -> list[torch.dtype]:
    return [getattr(torch, name) for name in (*low_dtypes(device), "float32")]


def _policy(dtype: torch.dtype, **settings: Any) -> amp.Policy:
    if dtype is torch.float32:
        return amp.Policy("O0", **settings)
    return amp.Policy("O2", "float16" if dtype is torch.float16 else "bfloat16", **settings)


# Each layer's kernel, its function, and the shapes of its operands.
_LAYERS: dict[str, tuple[str, Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "linear": ("matrix product", F.linear, [(2801, 131), (24, 131), (24,)]),
    "bmm": ("matrix product", torch.bmm, [(3, 37, 45), (3, 45, 29)]),
    "strided conv2d": ("direct", partial(F.conv2d, stride=2, padding=2), [_IMAGES, (24, 24, 5, 5)]),
    "3x3 conv2d": ("winograd", partial(F.conv2d, padding=1), [_IMAGES, (24, 24, 3, 3), (24,)]),
    "depthwise conv2d": ("depthwise", partial(F.conv2d, padding=1, groups=24), [_IMAGES, (24, 1, 3, 3)]),
    "attention": ("attention", F.scaled_dot_product_attention, [(2, 3, 101, 32)] * 3),
    "batch_norm": ("norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [_IMAGES, (24,), (24,)]),
    "group_norm": ("norm", lambda x, *w: F.group_norm(x, 4, *w), [_IMAGES, (24,), (24,)]),
    "layer_norm": ("norm", lambda x, *w: F.layer_norm(x, (131,), *w), [(201, 131), (131,), (131,)]),
    "max_pool2d": ("max pooling", lambda x: F.max_pool2d(x, 3, 2, 1), [_IMAGES]),
    "mean": ("column sum", lambda x: x.mean((2, 3)), [_IMAGES]),
    "gate": ("column sum", torch.mul, [_IMAGES, (3, 24, 1, 1)]),
    **{each.__name__: ("activation", each, [_IMAGES]) for each in (F.silu, F.gelu, F.mish)},
}


def layers(device: torch.device) -> str:
    """The layers as O2 runs them: by our C kernels on a CPU, and by torch's on any other device."""
    cases = _Cases(device)
    for dtype in _dtypes(device)[:-1]:
        by_torch = {"attention"} if hardware.processor.amx and dtype is torch.bfloat16 else set()
        if choice.torch_product_dtype(dtype, narrowest=24):
            by_torch |= {"matrix product", "direct"}
        for name, (kernel, function, shapes) in _LAYERS.items():
            operands = [torch.randn(shape).to(dtype) for shape in shapes]
            if shapes[0] == _IMAGES:
                operands = [each.to(memory_format=LAYOUT) if each.dim() == 4 else each for each in operands]
            if kernel == "norm":
                operands[1:] = [each.float() for each in operands[1:]]
            ours = cases.backend == "cpu" and kernel not in by_torch
            share = _FP32_ERROR if ours else _TORCH_ROUNDINGS * torch.finfo(dtype).eps
            with cases.case(name, dtype, [kernel] if ours else []):
                under_policy = partial(_under, _policy(dtype), function)
                _compare(under_policy, function, [each.requires_grad_() for each in operands], device, share)
    return cases.verdict(["cpu"])


def _under(policy: amp.Policy, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    with amp.auto_cast(policy):
        result = function(*operands)
    require(result.dtype is policy.low, f"the result is in {result.dtype}.")
    return result


def losses(device: torch.device) -> str:
    cases = _Cases(device)
    for dtype in _dtypes(device):
        logits, wide, shares = 3 * torch.randn(37, 1001), 3 * torch.randn(5, 21841), torch.rand(37, 1001)
        labels, soft = torch.randint(1001, (37,)), torch.randn_like(wide).softmax(1)
        variants: list[tuple[str, list[Tensor], dict[str, Any]]] = [
            ("cross_entropy", [logits, labels], {}),
            ("cross_entropy", [logits, labels, shares[0]], {"label_smoothing": 0.1, "reduction": "none"}),
            ("cross_entropy", [wide, soft], {}),
            ("binary_cross_entropy", [0.01 + 0.98 * logits.sigmoid(), shares], {}),
            ("binary_cross_entropy_with_logits", [logits, shares], {}),
            ("binary_cross_entropy_with_logits", [logits, shares, shares[0]], {"reduction": "none"}),
        ]
        for name, (x, *others), options in variants:
            ours, exact = (partial(getattr(owner, name), **options) for owner in (our_losses, F))
            with cases.case(name, dtype, ["bce" if name.startswith("binary") else name]):
                _compare(ours, exact, [x.to(dtype, copy=True).requires_grad_(), *others], device)
    return cases.verdict()


class _PlainRMSProp(torch.optim.Optimizer):
    """torch's RMSprop has its eps outside the root."""

    def __init__(self, params: Any, **settings: float) -> None:
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for param in group["params"]:
            state, grad = self.state[param], param.grad + group["weight_decay"] * param
            state["square"] = group["rho"] * state.get("square", 0) + (1 - group["rho"]) * grad**2
            move = group["lr"] * grad / (state["square"] + group["eps"]).sqrt()
            state["velocity"] = group["momentum"] * state.get("velocity", 0) + move
            param -= state["velocity"]


# Our optimizer, the one that runs in float64, and their settings.
_OPTIMIZERS: list[tuple[Any, Any, dict[str, Any]]] = [
    (optim.AdamW, torch.optim.AdamW, {"lr": 0.05}),
    (optim.Momentum, torch.optim.SGD, {"lr": 0.5, "momentum": 0.9, "nesterov": True}),
    (optim.RMSProp, _PlainRMSProp, {"lr": 0.01, "momentum": 0.9, "rho": 0.9, "eps": 1e-4}),
]
_CLIP_NORM = 100.0  # about a third of the gradients' norm
_EMA_DECAY = 0.75
# Whether each step overflows, and the loss scale after it.
_STEPS = [(False, 8), (False, 16), (True, 8), (False, 8)]


def optimizers(device: torch.device) -> str:
    cases = _Cases(device)
    kernels = ["update", "loss scale", "buffers"] if cases.backend == "triton" else ["update"]
    for dtype in _dtypes(device):
        for ours, exact, settings in _OPTIMIZERS:
            with cases.case(ours.__name__, dtype, kernels):
                builders = (partial(each, weight_decay=0.1, **settings) for each in (ours, exact))
                _compare_steps(device, dtype, *builders)
    return cases.verdict()


def _compare_steps(device: torch.device, dtype: torch.dtype, *builders: Callable[..., Any]) -> None:
    """Steps with unscaling, clipping, an EMA and an overflow, after which the buffers must be put back."""
    model = nn.Sequential(nn.BatchNorm1d(301), nn.Linear(301, 257))
    twin = dict(copy.deepcopy(model).double().named_parameters())
    averages = {name: value.detach().clone() for name, value in twin.items()}
    policy = _policy(dtype, loss_scale=amp.LossScale(enabled=True, init=8, growth_interval=2))
    optimizer = builders[0](model.to(device).parameters(), clip_norm=_CLIP_NORM)
    amp.decorate(model, policy, optimizer)
    exact, scaler = builders[1](twin.values()), amp.LossScaler(policy)
    ema = optim.EMA(model, _EMA_DECAY, optimizer=optimizer)
    for overflows, next_scale in _STEPS:
        buffers = [each.clone() for each in model.buffers()]
        model(torch.randn(4, 301).to(device))
        scaler.scale(torch.ones((), device=device))
        for name, param in model.named_parameters():
            grad = (torch.randn(param.shape) * scaler.get_scale()).to(param.dtype)
            if overflows and param.dim() == 2:
                grad[-1, -1] = torch.inf
            param.grad, twin[name].grad = grad.to(device), grad.double() / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        ema.update(scaler.skipped)
        restored = all(map(torch.equal, buffers, model.buffers()))
        require(bool(scaler.skipped) == overflows, "the wrong steps were skipped.")
        require(restored == overflows, "the buffers were put back after the wrong steps.")
        require(scaler.get_scale() == next_scale, f"the loss scale is not {next_scale}.")
        if not overflows:
            nn.utils.clip_grad_norm_(twin.values(), _CLIP_NORM)
            exact.step()
            for name, value in twin.items():
                averages[name].lerp_(value.detach(), 1 - _EMA_DECAY)
    masters = optim.fp32_state_dict(model)
    for name, param in model.named_parameters():
        _require_near("a weight", param, twin[name])
        _require_near("a master weight", masters[name], twin[name])
        _require_near("the EMA", ema.weights[name], averages[name])
