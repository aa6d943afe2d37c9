import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.support import LOW_DTYPES, assert_identical
from trainer import amp
from trainer.amp import execute, mode

# Each op's call, and the levels at which it is on a list by default.
OPS = {
    "matmul": (torch.matmul, "white"),
    "linear": (F.linear, "white"),
    "add": (lambda a, b: a + b, None),
    "concat": (lambda a, b: torch.cat([a, b]), None),
    "maximum": (lambda a, b: torch.maximum(a, other=b), None),
    "pow": (torch.pow, "black at O1"),
}
FLOATS = st.sampled_from([*LOW_DTYPES, torch.float32])


@st.composite
def policies(draw, ops):
    lists = {op: draw(st.sampled_from([None, None, "white", "black"])) for op in ops}
    white, black = ([op for op in ops if lists[op] == colour] for colour in ("white", "black"))
    level, dtype = draw(st.sampled_from(["OD", "O1", "O2"])), draw(st.sampled_from(["float16", "bfloat16"]))
    return amp.Policy(level, dtype, draw(st.booleans()), custom_white_list=white, custom_black_list=black)


def by_the_table(policy, op, dtypes):
    """The rule as docs/amp.md states it."""
    default = OPS[op][1]
    if op in policy.custom_white_list or (default == "white" and op not in policy.custom_black_list):
        return policy.low
    if op in policy.custom_black_list or policy.level == "OD" or default == f"black at {policy.level}":
        return torch.float32
    promotes = policy.level == "O1" or policy.use_promote
    return torch.float32 if promotes and torch.float32 in dtypes else policy.low


@pytest.mark.parametrize("op", OPS)
@given(data=st.data(), dtypes=st.tuples(FLOATS, FLOATS))
def test_any_policy_gives_any_operands_the_dtype_in_the_table(op, data, dtypes):
    policy, operands = (
        data.draw(policies(OPS)),
        [torch.rand(2, 2).to(each).requires_grad_() for each in dtypes],
    )
    with amp.auto_cast(policy):
        result = OPS[op][0](*operands)
        assert OPS[op][0](*[each.double() for each in operands]).dtype is torch.float64
        assert operands[0].detach().clone().add_(operands[1]).dtype is dtypes[0]
    assert result.dtype is by_the_table(policy, op, dtypes)
    assert tuple(grad.dtype for grad in torch.autograd.grad(result.sum(), operands)) == dtypes


class Mixed(nn.Module):
    """It calls the same layers plainly, in an fp32 region, under another policy and by keyword."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Identity())
        self.rest = nn.Sequential(nn.Conv2d(2, 2, 1, groups=2), nn.SiLU(True), nn.Linear(3, 3), nn.GELU())

    def forward(self, x):
        x = self.rest(self.conv(x))
        with torch.autocast("cpu", enabled=False):
            marked = self.rest(x)
        with amp.auto_cast(amp.Policy("OD", "float16")):
            nested = self.conv(x)
        return x, marked, nested, self.rest[2](input=x)


@given(
    policies(["conv2d", "depthwise_conv2d", "linear", "batch_norm", "relu", "gelu"]), FLOATS, st.booleans()
)
def test_layers_that_go_round_the_mode_give_what_the_mode_gives(policy, dtype, on_host):
    model, x = amp.decorate(Mixed(), policy), torch.randn(4, 2, 3, 3).to(dtype)
    twin = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "_on_host", lambda _: on_host)
        with amp.collect_operator_stats():
            counted = [twin(each) for each in (x, x, x.float())]
        assert_identical([model(each) for each in (x, x, x.float())], counted)


def test_they_do_go_round_it_but_never_round_a_users_mode(monkeypatch):
    seen, handle = [], mode.CastMode.__torch_function__
    monkeypatch.setattr(execute, "_on_host", lambda _: False)
    monkeypatch.setattr(
        mode.CastMode, "__torch_function__", lambda self, *call: seen.append(call[0]) or handle(self, *call)
    )
    model, x = amp.decorate(Mixed().conv, amp.Policy("O2", "bfloat16")), torch.randn(4, 2, 3, 3).bfloat16()
    model(x)
    assert F.conv2d in seen
    seen.clear()
    model(x)
    assert seen == []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            watched.append(func)
            return func(*args, **(kwargs or {}))

    watched = []
    with Watching():
        model(x)
    assert {F.conv2d, F.batch_norm, F.relu} <= set(watched)
