import itertools

import pytest
import torch
from torch import nn

from tests.conftest import TRITON
from tests.support import DTYPES, LOW_DTYPES, assert_identical, assert_matches, paddle, pairwise
from trainer import optim
from trainer.kernels.optimizers.bundle import CHUNK

SHAPES = [(), (0,), (3, 5), (CHUNK,), (CHUNK + 1025,)]


class PaddleRMSProp(torch.optim.Optimizer):
    """The formula in the documentation of paddle.optimizer.RMSProp, with an L2 regularizer."""

    def __init__(self, params, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                grad, state = param.grad + group["weight_decay"] * param, self.state[param]
                state["r"] = group["rho"] * state.get("r", 0) + (1 - group["rho"]) * grad**2
                step = group["lr"] * grad / (state["r"] + group["eps"]).sqrt()
                state["v"] = group["momentum"] * state.get("v", 0) + step
                param -= state["v"]


RULES = {
    "adamw": (optim.AdamW, torch.optim.AdamW, {"betas": (0.8, 0.999), "eps": 1e-6, "weight_decay": 0.1}),
    "momentum": (optim.Momentum, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "nesterov": (optim.Momentum, torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "rmsprop": (
        optim.RMSProp,
        PaddleRMSProp,
        {"rho": 0.9, "eps": 1e-3, "momentum": 0.9, "weight_decay": 0.1},
    ),
}


def master_of(optimizer, param):
    return optimizer.state[param].get("master", param)


def set_grad(param, grad):
    param.grad = None
    param.grad_dtype = grad.dtype
    param.grad = grad.to(param.device)


def two_groups(params):
    return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.003, "weight_decay": 0.0}]


@pairwise(rule=RULES, dtype=DTYPES, fp32_grads=[False, True])
def test_unscale_clip_and_update_match_float64(optimizer_device, rule, dtype, fp32_grads):
    ours, stock, settings = RULES[rule]
    values = [torch.randn(shape).to(dtype) for shape in SHAPES] + [torch.randn(7)]
    params = [nn.Parameter(value.to(optimizer_device, copy=True)) for value in values]
    exact = [nn.Parameter(value.double()) for value in values]
    optimizer = ours(two_groups(params), lr=0.01, clip_norm=50.0, **settings)
    reference = stock(two_groups(exact), lr=0.01, **settings)
    for size in (1.0, 0.1, 2.0):  # The second step is below the clipping norm.
        for param, twin in zip(params, exact, strict=True):
            grad = (torch.randn(param.shape) * size * 128).to(torch.float32 if fp32_grads else param.dtype)
            set_grad(param, grad)
            twin.grad = grad.double() / 128
        optimizer.step(loss_scale=torch.tensor(128.0, device=optimizer_device))
        assert_matches(optimizer.grad_norm, nn.utils.clip_grad_norm_(exact, 50.0))
        reference.step()
        for param, twin in zip(params, exact, strict=True):
            master = master_of(optimizer, param)
            assert master.dtype == torch.float32
            assert_matches(master, twin, operations=4, scale=1)
            assert_identical(param, master.to(param.dtype))


# The first position is in a whole chunk, and the second in the tail.
@pairwise(rule=["adamw", "nesterov", "rmsprop"], poison=[torch.inf, -torch.inf, torch.nan], position=[5, -1])
def test_one_non_finite_element_skips_the_whole_step(optimizer_device, rule, poison, position):
    params = [nn.Parameter(torch.randn(CHUNK + 3, device=optimizer_device).to(dtype)) for dtype in DTYPES[1:]]
    optimizer = RULES[rule][0](params, lr=0.1, **RULES[rule][2])
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    assert not optimizer.skipped

    def everything():
        return [value.clone() for p in params for value in (p, *optimizer.state[p].values())]

    before = everything()
    params[0].grad[position] = poison
    optimizer.step()
    assert optimizer.skipped
    assert_identical(everything(), before)


@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_parameters_are_rounded_to_nearest_even(optimizer_device, dtype):
    limits = torch.finfo(dtype)
    ties = 1 + limits.eps * (torch.arange(1100) % 50 + 0.5)
    targets = torch.cat([ties, -ties, torch.tensor([limits.smallest_normal * 0.3, 65519.0, 65520.0])])
    param = nn.Parameter(torch.zeros_like(targets, dtype=dtype, device=optimizer_device))
    set_grad(param, -targets)
    optim.Momentum([param], lr=1.0).step()
    assert_identical(param.cpu(), targets.to(dtype))


def test_any_memory_layout_gives_the_same_update(optimizer_device):
    value, grad = torch.randn(2, 16, 8, 3, 3, device=optimizer_device).half()
    shifted = torch.cat([value.new_zeros(1), value.flatten()])[1:].view_as(value)
    channels_last = value.to(memory_format=torch.channels_last)
    params = [nn.Parameter(tensor) for tensor in (value.clone(), channels_last, shifted, value.clone())]
    optimizer = optim.AdamW(params, lr=0.1)
    for _ in range(2):
        for param in params:
            param.grad = grad.clone()
        optimizer.step()
        params[3].data = params[3].data.to(memory_format=torch.channels_last)
    assert not torch.equal(params[0], value)
    for param in params[1:]:
        assert_identical(master_of(optimizer, param), master_of(optimizer, params[0]))


def test_a_parameter_without_a_gradient_keeps_its_own_step_count(optimizer_device):
    params = [nn.Parameter(torch.ones(3, device=optimizer_device)) for _ in range(2)]
    exact = [nn.Parameter(torch.ones(3).double()) for _ in range(2)]
    optimizer, reference = optim.AdamW(params, lr=0.1), torch.optim.AdamW(exact, lr=0.1)
    for active in (1, 2, 1, 2):
        for param, twin in zip(params[:active], exact, strict=False):
            param.grad = torch.randn_like(param)
            twin.grad = param.grad.cpu().double()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert [int(optimizer.state[param]["step"]) for param in params] == [4, 2]
    assert_matches(torch.stack(params), torch.stack(exact), operations=4)


PADDLE_CASES = {
    f"{name}-{case.get('name') or case['dtype'] + '-' + case['grad_dtype']}": (name, case)
    for name in ("adamw", "momentum")
    for case in paddle(name)["cases"] + paddle(name)["multi_precision"]
}
# Triton's interpreter needs seconds for a case. These take each way of clipping, and each 16-bit dtype.
INTERPRETED_CASES = """adamw-defaults adamw-clip_each adamw-clip_global adamw-bfloat16-float32
momentum-defaults momentum-l2_clip_each momentum-float16-float16""".split()
PADDLE_STATE = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "velocity": "momentum_buffer"}


def like_paddle(name, params, settings):
    groups = [{"params": [param]} for param in params]
    for index in settings.get("no_decay_params", []):
        groups[index]["weight_decay"] = 0.0
    get = settings.get
    clips = {"clip_norm": get("clip_by_global_norm"), "clip_tensor_norm": get("clip_each_by_norm")}
    if name == "adamw":
        betas = get("beta1", 0.9), get("beta2", 0.999)
        return optim.AdamW(groups, 1, betas, get("epsilon", 1e-8), get("weight_decay", 0.01), **clips)
    return optim.Momentum(
        groups, 1, get("momentum", 0.9), get("use_nesterov", False), get("l2_decay", 0), **clips
    )


@pytest.mark.parametrize(
    ("optimizer_device", "label"),
    [
        *itertools.product(["portable", "cpu"], PADDLE_CASES),
        *(pytest.param("gpu", label, marks=pytest.mark.gpu) for label in PADDLE_CASES),
        *(("interpreter", label) for label in INTERPRETED_CASES if "interpreter" in TRITON),
    ],
    indirect=["optimizer_device"],
)
def test_matches_paddle(optimizer_device, label):
    name, case = PADDLE_CASES[label]
    record = {**paddle(name), **case}
    dtype, grad_dtype = (getattr(torch, case.get(key, "float32")) for key in ("dtype", "grad_dtype"))
    params = [nn.Parameter(torch.tensor(row, device=optimizer_device).to(dtype)) for row in record["initial"]]
    optimizer = like_paddle(name, params, case["settings"])
    for step, lr in enumerate(record["learning_rates"]):
        for group, param, grad in zip(optimizer.param_groups, params, record["grads"][step], strict=True):
            group["lr"] = lr
            set_grad(param, torch.tensor(grad).to(grad_dtype))
        optimizer.step()
        for index, param in enumerate(params):
            master = torch.tensor(case.get("master", case["params"])[step][index])
            assert_matches(master_of(optimizer, param), master)
            if "master" in case:
                assert_identical(param.cpu(), torch.tensor(case["params"][step][index]).to(dtype))
    for key, rows in case["final_state"].items():
        # Paddle subtracts beta2 from 1 in fp32, which magnifies its rounding by 1 / (1 - beta2).
        operations = 16 + (0.25 / (1 - case["settings"].get("beta2", 0.999)) if key == "moment2" else 0)
        # A first moment is a sum of terms that cancel, each a tenth or more of a gradient near 1.
        scale = 0.1 if key == "moment1" else None
        for param, row in zip(params, rows, strict=True):
            assert_matches(optimizer.state[param][PADDLE_STATE[key]], torch.tensor(row), operations, scale)
