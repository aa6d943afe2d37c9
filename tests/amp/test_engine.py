import copy
import pickle
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import LOW_DTYPES, assert_identical
from trainer import amp, optim
from trainer.amp.op_table import TABLE
from trainer.config import op_names

HALF = amp.Policy("O2", "float16")
ALL_LOW = amp.Policy("O2", "float16", use_promote=False)


def calls(stats, op):
    return {dtype: count for dtype, count in stats.counts[op].items() if count}


def conv_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))


def counted(model, *inputs):
    with amp.collect_operator_stats() as stats:
        model(*inputs)
    return stats


def test_every_named_op_has_a_function():
    assert op_names.OPS - {op.name for op in TABLE.values()} == {
        "depthwise_conv2d",
        "deform_conv2d",
        "custom_op",
    }


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("sub", lambda x: 1 - x),
        ("div", lambda x: 1 / x),
        ("div", lambda x: x / 3),
        ("pow", lambda x: 2**x),
        ("mul", lambda x: 2 * x),
        ("neg", lambda x: -x),
        ("abs", abs),
        ("remainder", lambda x: x % 2),
        ("floor_divide", lambda x: x // 2),
        ("matmul", lambda x: x @ x),
        ("einsum", lambda x: torch.einsum("ij,jk->ik", [x, x])),
        ("stack", lambda x: torch.stack(tensors=(x, x))),
        ("linear", lambda x: F.linear(input=x, weight=x)),
        ("layer_norm", lambda x: torch.layer_norm(input=x, normalized_shape=(2,))),
        ("sigmoid", F.sigmoid),
        ("hardsigmoid", F.hardsigmoid),
        ("logsigmoid", F.logsigmoid),
        ("pad", lambda x: F.pad(x, (1, 1))),
        ("threshold", lambda x: F.threshold(x, 0.1, 0)),
        ("erf", torch.special.erf),
        ("exp", torch.ops.aten.exp.default),
    ],
)
def test_every_spelling_of_an_op_obeys_the_lists(op, call):
    x = torch.rand(2, 2) + 1
    with amp.auto_cast(amp.Policy("O1", "float16", custom_white_list=[op])):
        assert call(x).dtype == torch.float16
    with amp.auto_cast(amp.Policy("O2", "float16", custom_black_list=[op])):
        assert call(x.half()).dtype == torch.float32


@given(
    st.sampled_from(sorted(op_names.OPS)), st.sampled_from(["OD", "O1", "O2"]), st.booleans(), st.booleans()
)
def test_a_custom_entry_beats_every_default(op, level, use_promote, any_fp32):
    assert (
        amp.Policy(level, "float16", use_promote, custom_white_list=[op]).target(op, any_fp32)
        is torch.float16
    )
    assert (
        amp.Policy(level, "float16", use_promote, custom_black_list=[op]).target(op, any_fp32)
        is torch.float32
    )


def test_a_black_listed_linear_runs_in_fp32_as_module_and_function():
    policy = amp.Policy("O2", "float16", custom_black_list=["linear"])
    model = amp.decorate(conv_net(), policy)
    with amp.auto_cast(policy), amp.collect_operator_stats() as stats:
        F.linear(model(torch.rand(2, 3, 4, 4)).half(), torch.ones(2, 2).half())
    assert (calls(stats, "linear"), calls(stats, "conv2d")) == ({"float32": 2}, {"float16": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"custom_black_list": ["sofmax"]}, "custom_black_list: unknown op 'sofmax'. Did you mean 'softmax'"),
        ({"custom_black_list": ["matmul_v2"], "custom_white_list": ["matmul"]}, "both hold 'matmul'"),
        ({"custom_black_list": ["reshape"]}, "never cast"),
        ({"custom_white_list": "relu"}, "expected a list"),
        ({"level": "O3"}, "amp.level: expected one of"),
        ({"dtype": torch.float32}, "amp.dtype"),
        ({"use_promote": 2}, "true or false"),
        ({"loss_scale": {"inti": 1}}, "Did you mean 'init'"),
    ],
)
def test_a_bad_policy_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        amp.Policy(**settings)


def test_in_place_calls_and_views_keep_their_tensor():
    x, out = torch.ones(4), torch.empty(4)
    with amp.auto_cast(ALL_LOW):
        x.view(2, 2)[0].mul_(1 + 2**-20)
        assert torch.add(x, x, out=out) is out
    assert out.tolist() == [2 + 2**-19] * 2 + [2.0] * 2


def test_assigning_a_low_result_into_an_fp32_tensor_works():
    x = torch.zeros(3, 2)
    with amp.auto_cast(HALF):
        x[torch.tensor([0, 2])] = torch.ones(2, 2) @ torch.ones(2, 2)
    assert x[:, 0].tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("fft", lambda x: torch.fft.rfft(x).real),
        ("inv", torch.linalg.inv),
        ("pdist", F.pdist),
        ("masked_fill", lambda x: x.masked_fill(x > 0.5, -1e9)),
    ],
)
def test_an_op_without_a_low_kernel_runs_in_fp32(op, call):
    x = torch.rand(3, 3).half()
    with amp.auto_cast(ALL_LOW), amp.collect_operator_stats() as stats:
        result = call(x)
    assert calls(stats, op) == {"float32": 1}
    assert_identical(result, call(x.float()))


def test_library_ops_get_operands_of_one_dtype():
    layer = amp.decorate(torchvision.ops.DeformConv2d(2, 2, 1), amp.Policy("O2", "bfloat16"))
    assert calls(counted(layer, torch.rand(1, 2, 3, 3), torch.rand(1, 2, 3, 3)), "deform_conv2d") == {
        "float32": 1
    }


@pytest.mark.parametrize("training", [True, False])
def test_the_inside_of_attention_obeys_the_policy(training):
    policy = amp.Policy("O2", "bfloat16", custom_black_list=["softmax"])
    attention = amp.decorate(nn.MultiheadAttention(8, 2, batch_first=True).train(training), policy)
    layer = amp.decorate(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(training), policy)
    x = torch.randn(2, 5, 8)
    with torch.set_grad_enabled(training):
        stats, fused = counted(attention, x, x, x), counted(layer, x)
    assert [calls(stats, op) for op in ("linear", "bmm", "softmax")] == [{"bfloat16": 2}] * 2 + [
        {"float32": 1}
    ]
    assert calls(fused, "scaled_dot_product_attention") == {"bfloat16": 1}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_take_any_input(level, kind):
    model = nn.Sequential(nn.Linear(4, 4), kind(4, 3))
    x = torch.randn(5, 2, 4)
    expected = model(x)[0], model[1](x)[0]
    amp.decorate(model, amp.Policy(level, "float16"))
    actual = model(x)[0].float(), model[1](x)[0].float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * torch.finfo(torch.float16).eps)


def test_fp32_modules_store_and_compute_in_fp32():
    model = nn.ModuleDict({"body": conv_net(), "head": nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))})
    model = amp.decorate(
        nn.Sequential(*model.values()), amp.Policy("O2", "float16", False, fp32_modules=["1"])
    )
    stats = counted(model, torch.rand(2, 3, 4, 4))
    assert (model[0][4].weight.dtype, model[1][0].weight.dtype) == (torch.float16, torch.float32)
    assert calls(stats, "linear") == calls(stats, "relu") == {"float16": 1, "float32": 1}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_works_as_an_fp32_module():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    model = nn.Sequential(nn.Linear(4, 4), scripted, nn.Linear(4, 2))
    amp.decorate(model, amp.Policy("O2", "float16", fp32_modules=["1"]))
    assert model(torch.randn(2, 4)).dtype == torch.float16


def test_fp32_modules_take_globs_and_refuse_what_matches_nothing():
    model = amp.decorate(timm.create_model("resnet10t"), amp.Policy(fp32_modules=["layer*.0.conv2"]))
    wide = [name for name, param in model.named_parameters() if param.dim() > 1 and param.itemsize == 4]
    assert wide == [f"layer{stage}.0.conv2.weight" for stage in range(1, 5)]
    with pytest.raises(ValueError, match=r"'layer_1' matches nothing.*'layer1'"):
        amp.decorate(model, amp.Policy(fp32_modules=["layer_1"]))


def test_a_region_with_autocast_off_runs_in_fp32_and_autocast_outside_has_no_say():
    x = torch.rand(2, 2)
    with (
        torch.autocast("cpu", torch.bfloat16),
        amp.auto_cast(amp.Policy("O1", "float16", custom_black_list=["linear"])),
    ):
        assert (F.linear(x, x).dtype, (x @ x).dtype) == (torch.float32, torch.float16)
        with torch.autocast("cpu", enabled=False):
            assert (x @ x.half()).dtype == torch.float32
        assert (x @ x).dtype == torch.float16


def test_the_innermost_policy_holds_and_nothing_is_cast_twice():
    model, x = amp.decorate(nn.Linear(2, 2), amp.Policy("O1", "bfloat16")), torch.rand(2, 2)
    with amp.auto_cast(HALF), amp.collect_operator_stats() as stats:
        assert model(x).dtype == torch.bfloat16
        with amp.auto_cast(amp.Policy("O0")):
            assert (x @ x).dtype == torch.float32
    assert calls(stats, "cast") == {"float32": 3}


def test_the_policy_ends_with_an_exception_and_stays_in_its_thread():
    x, seen = torch.rand(2, 2), []
    with pytest.raises(RuntimeError):
        amp.decorate(nn.Linear(3, 3), HALF)(x)
    assert (x @ x).dtype == torch.float32
    with amp.auto_cast(HALF):
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
    assert seen == [torch.float32]


def test_promote_decides_only_where_something_yields_fp32():
    x = torch.rand(2, 3, 4, 4)
    assert counted(amp.decorate(conv_net(), HALF), x).promote_decided == 0
    for use_promote, dtype in ((True, "float32"), (False, "float16")):
        policy = amp.Policy("O2", "float16", use_promote, custom_black_list=["batch_norm"])
        stats = counted(amp.decorate(conv_net(), policy), x)
        assert (stats.promote_decided, calls(stats, "relu")) == (1, {dtype: 1})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_decorated_model_uses_its_own_weights(duplicate):
    model, x = amp.decorate(conv_net(), HALF), torch.rand(2, 3, 4, 4)
    expected, twin = model(x), duplicate(model)
    nn.init.zeros_(model[0].weight)
    assert_identical(twin(x), expected)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_nothing_is_lost_by_choosing_o2(optimizer_first):
    model = conv_net()
    model[4].requires_grad_(False)
    original = copy.deepcopy(model.state_dict())
    optimizer = optim.AdamW(model.parameters()) if optimizer_first else None
    amp.decorate(model, HALF, optimizer)
    optimizer = optimizer or optim.AdamW(model.parameters())
    assert_identical(optimizer.state[model[0].weight]["master"], original["0.weight"])
    assert_identical(optim.fp32_state_dict(model), original)
    assert_identical(amp.decorate(model, amp.Policy("O0"), optimizer).state_dict(), original)


@pytest.mark.parametrize(("master_grad", "total"), [(True, 1 + 2**-10), (False, 1.0)])
def test_master_grad_accumulates_in_fp32(master_grad, total):
    model = amp.decorate(nn.Linear(1, 1, bias=False), amp.Policy("O2", "bfloat16", master_grad=master_grad))
    for value in (1.0, 2**-10):
        model(torch.tensor([value])).backward()
    assert model.weight.grad.item() == total


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_activation_checkpointing_gives_the_same_gradients(reentrant, level):
    class Model(nn.Sequential):
        def forward(self, x, recompute):
            x = self[0](x)
            return checkpoint(self[1], x, use_reentrant=reentrant) if recompute else self[1](x)

    block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 1))
    model, x, grads = amp.decorate(Model(nn.Linear(4, 4), block), amp.Policy(level)), torch.randn(3, 4), []
    for recompute in (False, True):
        model.zero_grad()
        model(x, recompute).sum().backward()
        grads.append([param.grad for param in model.parameters()])
    assert_identical(*grads)


ZOO = {
    "resnet10t": {},
    "mobilenetv3_small_050": {},
    "convnext_atto": {},
    "test_vit": {"img_size": 64},
    "test_efficientnet_evos": {},
    "efficientvit_b0": {},
    "xcit_nano_12_p16_224": {"img_size": 64, "depth": 1},
}


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("dtype", LOW_DTYPES)
def test_stock_models_follow_fp32_at_every_level(name, dtype):
    plain, x = timm.create_model(name, num_classes=10, **ZOO[name]).eval(), torch.randn(2, 3, 64, 64)
    expected = plain(x)
    for level, use_promote in (("OD", True), ("O1", True), ("O2", True), ("O2", False)):
        model = amp.decorate(copy.deepcopy(plain), amp.Policy(level, dtype, use_promote))
        output = model(x)
        # Independent roundings add up as a square root, and these models make at most a few hundred.
        assert 0 < (output - expected).norm() / expected.norm() < 16 * torch.finfo(dtype).eps
        model.train()(x).float().mean().backward()
        assert all(param.grad.dtype == param.dtype for param in model.parameters())
