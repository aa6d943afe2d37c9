"""The cast rule, lists, storage and op counts against records from PaddlePaddle.

Each `Exception:` comment names a row of the table in docs/amp.md.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import LOW_DTYPES, paddle
from trainer import amp, optim
from trainer.config import op_names

DECISIONS, COUNTS = paddle("cast_decisions"), paddle("op_counts")
IMAGE, CHANNELS = (2, 2, 4, 4), (2,)


def plus_equals(x, y):
    x += y
    return x


# The recorded call: our op's name, the call in torch, and its operands' shapes if not all IMAGE.
CALLS = {
    **{name: (name, getattr(F, name)) for name in "relu gelu silu hardswish softplus dropout".split()},
    **{
        name: (name, getattr(torch, name))
        for name in "sigmoid tanh sqrt rsqrt exp log log1p square sum mean prod max matmul add".split()
    },
    **{name: (name, partial(getattr(torch, name), dim=1)) for name in ("softmax", "log_softmax", "cumsum")},
    "pow(x, 2)": ("pow", lambda x: x**2),
    "x * 2.0": ("mul", lambda x: x * 2.0),
    "vector_norm": ("norm", torch.linalg.vector_norm),
    "reshape": (None, lambda x: x.reshape(-1)),
    "transpose": (None, lambda x: x.transpose(0, 1)),
    "flatten": (None, torch.flatten),
    "max_pool2d": ("max_pool2d", lambda x: F.max_pool2d(x, 2)),
    "max_pool2d(return_mask)": (
        "max_pool2d_with_indices",
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    ),
    "adaptive_avg_pool2d": ("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 2)),
    "interpolate(nearest)": ("interpolate", lambda x: F.interpolate(x, 8)),
    "interpolate(bilinear)": ("interpolate", lambda x: F.interpolate(x, 8, mode="bilinear")),
    "cast(float32)": ("cast", lambda x: x.float()),
    "relu_ (in place)": ("relu", lambda x: F.relu(x, inplace=True)),
    "exp_ (in place)": ("exp", lambda x: x.exp_()),
    "add_ (in place)": ("add", lambda x, y: x.add_(y)),
    "bmm": ("bmm", torch.bmm, [(2, 3, 3)] * 2),
    "conv2d": ("conv2d", F.conv2d),
    "conv2d(depthwise)": ("depthwise_conv2d", lambda x, w: F.conv2d(x, w, groups=2), [IMAGE, (2, 1, 3, 3)]),
    "conv2d_transpose": ("conv_transpose2d", F.conv_transpose2d),
    "conv3d": ("conv3d", F.conv3d, [(2, *IMAGE)] * 2),
    "x + y": ("add", lambda x, y: x + y),
    "x += y": ("add", plus_equals),
    "multiply": ("mul", torch.multiply),
    "multiply(y is 0-d)": ("mul", torch.multiply, [IMAGE, ()]),
    "bce_loss": ("binary_cross_entropy", F.binary_cross_entropy),
    "bce_with_logits": ("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits),
    "softmax_with_cross_entropy": ("cross_entropy", F.cross_entropy, [(3, 2), (3,)]),
    "concat": ("cat", lambda x, y: torch.concat([x, y])),
    "embedding": ("embedding", lambda table, ids: F.embedding(ids, table), [(3, 2), (3,)]),
    "linear_v2": ("linear", F.linear, [(3, 2), (2, 2), CHANNELS]),
    "layer_norm": ("layer_norm", lambda x, *p: F.layer_norm(x, (4,), *p), [IMAGE, (4,), (4,)]),
    "batch_norm": ("batch_norm", F.batch_norm, [IMAGE] + [CHANNELS] * 4),
    "group_norm": ("group_norm", lambda x, *p: F.group_norm(x, 1, *p), [IMAGE, CHANNELS, CHANNELS]),
    "instance_norm": (
        "instance_norm",
        lambda x, *p: F.instance_norm(x, None, None, *p),
        [IMAGE] + [CHANNELS] * 2,
    ),
}
WHITE_HERE = {"bmm", "conv2d(depthwise)", "conv2d_transpose", "conv3d"}


def recorded_target(row, mode):
    """What Paddle chose, or what we choose where we differ on purpose."""
    if mode < 2:
        return None
    if row["call"] in WHITE_HERE:
        return "low"  # Exception: the compute-heavy ops are all white-listed.
    if row["call"] in ("x += y", "reshape", "transpose", "flatten"):
        return None  # Exceptions: += is in place, and views pass through.
    if row.get("custom_black_list") == ["matmul"]:
        return "float32"  # Exception: Paddle ignores a name that it does not know.
    if row["call"] in ("group_norm", "instance_norm"):
        # Exception: only the activation decides, for every norm. Take the row where all agree with it.
        uniform = [row["inputs"][0]] * 3
        row = next(r for r in DECISIONS["rows"] if (r["call"], r["inputs"]) == (row["call"], uniform))
    return row["target"][mode]


@pytest.mark.parametrize("low", LOW_DTYPES)
@pytest.mark.parametrize(
    "row", DECISIONS["rows"], ids=lambda row: f"{row['call']}({','.join(row['inputs'])})"
)
def test_cast_decisions(row, low):
    op, call, *shapes = CALLS[row["call"]]
    shapes = shapes[0] if shapes else [IMAGE] * len(row["inputs"])
    named = {"low": low, "other_low": LOW_DTYPES[low is torch.float16]}
    dtypes = [named.get(name) or getattr(torch, name) for name in row["inputs"]]
    lists = {key: row[key] for key in ("custom_white_list", "custom_black_list") if key in row}
    if lists == {"custom_white_list": ["no_such_op"]}:
        with pytest.raises(ValueError, match="unknown op"):  # Exception: unknown names are errors.
            amp.Policy(**lists)
        return
    values = [(torch.rand(shape) * 0.8 + 0.1).to(dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def outcome(operands):
        torch.manual_seed(0)
        try:
            return call(*[operand.clone() for operand in operands])
        except RuntimeError:
            return None  # Left alone, torch refuses some mixes of dtypes.

    for mode, label in enumerate(DECISIONS["modes"]):
        level, promote = label.split("/")
        policy = amp.Policy(level, low, use_promote=promote == "promote", **lists)
        with amp.auto_cast(policy), amp.collect_operator_stats() as stats:
            result = outcome(values)
        target = recorded_target(row, mode)
        if target is None or not {torch.float32, *LOW_DTYPES} & set(dtypes):
            torch.testing.assert_close(result, outcome(values), rtol=0, atol=0, msg=label)
            continue
        dtype = named.get(target, torch.float32)
        assert stats.counts[op][str(dtype).removeprefix("torch.")] == 1, label
        # The result is that of the rounded operands, so the cast was really made.
        castable = 1 if op.endswith("_norm") else len(values)
        rounded = [v.to(dtype) if v.dtype.itemsize <= 4 else v for v in values[:castable]] + values[castable:]
        expected = outcome([v.float() if v.dtype.itemsize == 2 else v for v in rounded])
        if "cross_entropy" not in op and torch.float64 not in dtypes:
            expected = expected.to(dtype)
        step = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result, expected, rtol=2 * step, atol=step, msg=label)


# These have no counterpart in torch. Paddle's `mul` is an old matmul, and its `pnorm` matches no op.
UNMATCHED = """fake_quantize_dequantize_abs_max fake_quantize_dequantize_moving_average_abs_max
fused_feedforward fused_rotary_position_embedding c_softmax_with_multi_label_cross_entropy hsigmoid_loss
log_loss margin_cross_entropy mul pnorm""".split()


@pytest.mark.parametrize("record", paddle("amp_lists")["lists"], ids=lambda r: f"{r['level']}-{r['dtype']}")
def test_default_lists(record):
    policy = amp.Policy(record["level"], record["dtype"])
    white, black = (
        {op for name in record[colour] if name not in UNMATCHED for op in op_names.resolve(name, colour)}
        for colour in ("white", "black")
    )
    assert policy.black_list == black
    assert policy.white_list >= white
    # Exception: every convolution and batched product is white-listed.
    assert all("conv" in op or op.endswith("mm") for op in policy.white_list - white)


LAYERS = {
    "Linear": lambda: nn.Linear(2, 2),
    "Conv2D": lambda: nn.Conv2d(2, 2, 1),
    "Embedding": lambda: nn.Embedding(2, 2),
    "PReLU": nn.PReLU,
    "BatchNorm1D": lambda: nn.BatchNorm1d(2),
    "BatchNorm2D": lambda: nn.BatchNorm2d(2),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(2),
    "LayerNorm": lambda: nn.LayerNorm(2),
    "InstanceNorm2D": lambda: nn.InstanceNorm2d(2, affine=True),
    "GroupNorm": lambda: nn.GroupNorm(1, 2),
    "layer with a float32 and an int64 buffer": lambda: nn.BatchNorm1d(2, affine=False),
}


@pytest.mark.parametrize(
    "record", paddle("decorate")["layers"], ids=lambda r: "{layer}-{level}-{dtype}".format(**r)
)
def test_storage(record):
    layer = amp.decorate(LAYERS[record["layer"]](), amp.Policy(record["level"], record["dtype"]))
    expected = set(record["state"].values()) - {"int64"}
    if "Norm" in record["layer"] or "buffer" in record["layer"]:
        expected = {"float32"}  # Exception: every norm layer stays fp32, and buffers keep their dtype.
    stored = {value.dtype for value in layer.state_dict().values()} - {torch.int64}
    assert stored == {getattr(torch, name) for name in expected}


class ConvNet(nn.Module):
    """Exception: conv and linear include their bias here, so Paddle's separate adds are spelled out."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(1, 6, 3), nn.Linear(96, 4)

    def forward(self, x):
        x = F.conv2d(x, self.conv.weight) + self.conv.bias.view(-1, 1, 1)
        x = F.relu(x.float()).flatten(1)
        return (x @ self.linear.weight.T + self.linear.bias).softmax(1).mean()


def conv_net_counts(record, dtype):
    policy, model = amp.Policy(record["level"], dtype, record["use_promote"]), ConvNet()
    optimizer = optim.AdamW(model.parameters())
    amp.decorate(model, policy, optimizer)
    with amp.collect_operator_stats() as stats:
        model(torch.rand(1, 1, 6, 6)).backward()
        optimizer.step()
    return stats.counts


def small_net_dtypes(record, dtype):
    conv, linear = nn.Conv2d(1, 6, 3, bias=False), nn.Linear(4, 4)
    with amp.auto_cast(amp.Policy(record["level"], dtype, record["use_promote"])):
        outputs = {"conv": conv(torch.rand(1, 1, 6, 6))}
        outputs["add"] = outputs["conv"] + torch.ones_like(outputs["conv"])
        outputs["linear"] = F.linear(outputs["add"], linear.weight) + linear.bias
    return {name: str(output.dtype).removeprefix("torch.") for name, output in outputs.items()}


def our_name(name):
    return name if name == "adamw" else next(iter(op_names.resolve(name, "")))


@pytest.mark.parametrize("record", COUNTS["unit_test_expectations"][:6])
def test_op_counts_of_paddles_unit_tests(record):
    if record["network"] == "small_net":
        assert small_net_dtypes(record, "float16") == record["dtypes"]
    else:
        counts = conv_net_counts(record, "float16")
        expected = record["float16_calls"]
        assert {name: counts[our_name(name)]["float16"] for name in expected} == expected


def test_op_counts_with_master_grad_and_accumulation():
    record, model = COUNTS["unit_test_expectations"][6], nn.Linear(2, 4)
    optimizer = optim.AdamW(model.parameters())
    amp.decorate(model, amp.Policy("O2", "float16", master_grad=True), optimizer)
    with amp.collect_operator_stats() as stats:
        for batch in range(4):
            F.l1_loss(model(torch.rand(2, 2)), torch.rand(2, 4).half()).backward()
            assert model.weight.grad.dtype == getattr(torch, record["gradient_dtype"])
            if batch % 2:
                optimizer.step()
                optimizer.zero_grad()
    ours = {"matmul_v2": stats.counts["linear"]["float16"], "adam": stats.counts["adamw"]["float16"]}
    assert ours == record["float16_calls"]


@pytest.mark.parametrize("record", COUNTS["replayed_in_bfloat16"])
def test_op_counts_in_bfloat16(record):
    expected = amp.OperatorStats()
    for op, dtype in record["conv_net"]:
        if op != "flatten":  # Exception: views pass through.
            expected.add(op, getattr(torch, dtype))
    counts = conv_net_counts(record, "bfloat16")
    assert {op: row for op, row in counts.items() if op not in ("cast", "adamw")} == expected.counts
    assert small_net_dtypes(record, "bfloat16") == record["small_net"]


def adamw_with_one_gradient():
    params = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    params[0].grad = torch.ones(1)
    optim.AdamW(params).step()


f16, b16, f32, f64, i64 = (
    torch.ones(2, 2, dtype=dtype) for dtype in (*LOW_DTYPES, torch.float32, torch.float64, torch.int64)
)
PRODUCT = (torch.ones(1, requires_grad=True) * 2).sum()
STATS_CALLS = [
    lambda: f16.exp(),
    lambda: b16 * b16,
    lambda: b16 * f32,
    lambda: f64.exp(),
    lambda: i64 + i64,
    lambda: f32.half(),
    lambda: f16.to(torch.float32),
    lambda: f16 > f16,
    lambda: F.embedding(i64, f16),
    lambda: f32.clone().add_(1),
    lambda: PRODUCT.backward(),
    adamw_with_one_gradient,
]


@pytest.mark.parametrize(("record", "call"), list(zip(COUNTS["stats_rules"], STATS_CALLS, strict=True)))
def test_what_counts_as_a_call(record, call):
    # Paddle's own promotion is a cast op. Here only a policy casts.
    policy = amp.Policy("O1" if "bfloat16, float32" in record["call"] else "O0")
    with amp.auto_cast(policy), amp.collect_operator_stats() as stats:
        call()
    expected = {
        name.rstrip("_") if name in ("cast", "adamw_") else our_name(name): row
        for name, row in record["counts"].items()
        if name not in ("fill_constant", "full_")  # Making a tensor is no operator to a policy.
    }
    assert {op: list(row.values()) for op, row in stats.counts.items()} == expected
