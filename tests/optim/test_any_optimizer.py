import copy
import io
import itertools
import json

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_identical
from trainer import amp, optim
from trainer.optim import abilities, wide_products

pytestmark = pytest.mark.filterwarnings("ignore:It is highly recommended")

OF_TORCH = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
OF_TIMM = """adabelief adafactor adafactorbv adamp adan adopt cadamw kron lamb laprop lars lion lookahead_adam
madgrad mars muon adamuon nadamw novograd rmsproptf sgdp""".split()
EVERY = [*OF_TORCH, *OF_TIMM]


def make(name, params):
    if name in OF_TORCH:
        return getattr(torch.optim, name)(params, lr=0.01)
    more = {"deterministic": True} if name == "kron" else {}
    return timm.optim.create_optimizer_v2(list(params), name, 0.01, 0.01, **more)


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # Kron would take a minute to compile.
        yield


def network():
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(32, 4))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_at(model, step):
    torch.manual_seed(step)
    images = torch.randn(8, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    return F.cross_entropy(model(images).float(), torch.arange(8) % 4)


def train(model, optimizer, scaler, steps, factor=1.0):
    for step in steps:
        scaler.scale(loss_at(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def prepared(name, late=False, **settings):
    model, policy = network(), amp.Policy(loss_scale=amp.LossScale(init=64), **settings)
    optimizer = None if late else make(name, model.parameters())
    amp.decorate(model, policy, optimizer)
    return model, optimizer or make(name, model.parameters()), amp.LossScaler(policy)


@pytest.mark.parametrize("name", EVERY)
def test_ten_steps_at_o0_equal_the_stock_optimizers(name, monkeypatch):
    monkeypatch.setattr(wide_products, "_is_native", lambda dtype: True)  # They add in another order.
    model, optimizer, scaler = prepared(name, level="O0")
    train(model, optimizer, scaler, range(10))
    plain = network()
    stock = make(name, plain.parameters())
    for step in range(10):
        loss_at(plain, step).backward()
        stock.step()
        stock.zero_grad()
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize(("dtype", "master_grad"), [("float16", False), ("bfloat16", True)])
def test_masters_take_the_stock_optimizers_steps_with_the_unscaled_gradients(name, dtype, master_grad):
    model, optimizer, scaler = prepared(name, dtype=dtype, master_grad=master_grad)
    plain = network()
    stock = make(name, plain.parameters())
    for step in range(7):
        scaler.scale(loss_at(model, step)).backward()
        for low, wide in zip(model.parameters(), plain.parameters(), strict=True):
            wide.grad = low.grad.float() / scaler.get_scale()
        torch.manual_seed(step)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        torch.manual_seed(step)
        with wide_products.wide_products(plain.parameters()):
            stock.step()
    weights = optim.fp32_state_dict(model)
    for key, wide in plain.named_parameters():
        assert_identical(weights[key], wide.detach())
    assert_identical(model[0].weight.detach(), weights["0.weight"].to(getattr(torch, dtype)))
    assert optimizer.param_groups[0]["params"][0] is model[0].weight


# The last two ways both go through `state_dict`, so the optimizers take turns at them.
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, "by name") for name in EVERY),
        *zip(EVERY, itertools.cycle(["state_dict", "built after decorate"])),
    ],
)
def test_a_resumed_loop_ends_with_the_same_bits(name, way):
    straight, first, second = (
        prepared(name, way == "built after decorate", dtype="float16") for _ in range(3)
    )
    train(*straight, range(13))
    train(*first, range(7))
    if way == "by name":
        tensors, rest = optim.with_masters(first[1]).named_state(dict(first[0].named_parameters()))
        tensors = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
        model = network()
        model.load_state_dict(optim.fp32_state_dict(first[0]))
        second = model, make(name, model.parameters()), second[2]
        amp.decorate(model, amp.Policy(dtype="float16"), second[1])
        rest = json.loads(json.dumps(rest))
        optim.with_masters(second[1]).load_named_state(dict(model.named_parameters()), tensors, rest)
    else:
        torch.save([part.state_dict() for part in first], file := io.BytesIO())
        for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
    train(*second, range(7, 13))
    assert_identical(optim.fp32_state_dict(second[0]), optim.fp32_state_dict(straight[0]))


@pytest.mark.parametrize("level", ["O0", "OD", "O1", "O2"])
def test_a_skipped_step_changes_nothing(level):
    model, optimizer, scaler = prepared("Adamax", level=level, dtype="float16")
    train(model, optimizer, scaler, range(2))
    before = copy.deepcopy((optim.fp32_state_dict(model), optimizer.state_dict()["state"]))
    train(model, optimizer, scaler, [2], factor=torch.inf)
    assert_identical((optim.fp32_state_dict(model), optimizer.state_dict()["state"]), before)
    assert scaler.skipped_steps == 1


def test_updates_too_small_for_16_bits_add_up_without_a_scaler():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=2.0**-12)
    amp.decorate(layer, amp.Policy(dtype="bfloat16"), optimizer)
    for _ in range(64):
        layer(torch.ones(1, 1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert layer.weight.item() == 1 - 2.0**-6


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_is_of_the_true_gradients(by_hand):
    model, optimizer, scaler = prepared("SGD", dtype="float16")
    before = copy.deepcopy({key: optim.fp32_state_dict(model)[key] for key, _ in model.named_parameters()})
    scaler.scale(loss_at(model, 0)).backward()
    if by_hand:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.25)
    else:
        optim.with_masters(optimizer).clip_norm = 0.25
    scaler.step(optimizer)
    moved = torch.cat([(optim.fp32_state_dict(model)[key] - old).flatten() for key, old in before.items()])
    assert float(moved.norm()) == pytest.approx(0.01 * 0.25, rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["scheduler", "decorate"])
def test_a_torch_scheduler_sets_the_rate_and_warns_of_nothing(first):
    layer, policy = nn.Linear(1, 1, bias=False), amp.Policy(dtype="bfloat16")
    nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    if first == "decorate":
        amp.decorate(layer, policy, optimizer)
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), amp.LossScaler(policy)
    amp.decorate(layer, policy, optimizer)
    for step in range(3):
        layer(torch.ones(1, 1)).sum().backward()
        if step == 1:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    assert layer.weight.item() == -1.75


def test_masters_follow_loaded_weights_new_groups_and_another_level():
    model, optimizer, scaler = prepared("SGD", dtype="bfloat16")
    train(model, optimizer, scaler, range(2))
    model.load_state_dict({key: torch.ones_like(value) for key, value in model.state_dict().items()})
    extra = amp.decorate(nn.Linear(1, 1, bias=False), amp.Policy(dtype="bfloat16"))
    optimizer.add_param_group({"params": list(extra.parameters())})
    start = optim.fp32_state_dict(extra)["weight"]
    for level, expected in (("O2", 0.99), ("O0", 0.98), ("O2", 0.97)):
        amp.decorate(model, amp.Policy(level, "bfloat16"), optimizer)
        for param in (*model.parameters(), extra.weight):
            param.grad = torch.ones_like(param)
        optimizer.step()
        torch.testing.assert_close(optim.fp32_state_dict(model)["4.bias"], torch.full((4,), expected))
    torch.testing.assert_close(optim.fp32_state_dict(extra)["weight"], start - 0.03)


def test_an_optimizer_with_a_closure_trains_the_masters():
    model = network().to(memory_format=torch.contiguous_format)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)
    amp.decorate(model, amp.Policy(dtype="bfloat16"), optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := loss_at(model, 0)).backward()
        return loss

    assert optimizer.step(closure).item() > 10 * closure().item()


def test_one_that_keeps_its_parameters_elsewhere_is_refused():
    class Secretive(torch.optim.SGD):
        def step(self):
            model[0].weight.detach().add_(1)

    model = network()
    optimizer = Secretive(model.parameters())
    amp.decorate(model, amp.Policy(), optimizer)
    with pytest.raises(TypeError, match="outside its param_groups"):
        optimizer.step()


@pytest.mark.parametrize("kind", [timm.optim.Muon, torch.optim.Muon])
def test_muons_products_run_in_fp32_where_16_bits_would_crawl(kind, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__:
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    results = {}
    for native in (True, False):
        monkeypatch.setattr(wide_products, "_is_native", lambda dtype, native=native: native)
        torch.manual_seed(0)
        weight, dtypes = nn.Parameter(torch.zeros(16, 48)), set()
        weight.grad = torch.randn(16, 48)
        with Products():
            optim.with_masters(kind([weight], lr=1.0)).step()
        results[native] = weight.detach()
        assert dtypes == {torch.bfloat16 if native else torch.float32}
    # Five iterations, each of which may round the other way.
    assert (results[True] - results[False]).norm() <= 5 * torch.finfo(torch.bfloat16).eps * results[
        True
    ].norm()


def on_whole_and_shards(build):
    """Three ranks share two rows, so one has none."""
    torch.manual_seed(0)
    whole = nn.Parameter(torch.randn(2, 16))
    shards = [nn.Parameter(part.clone()) for part in whole.detach().split([1, 1, 0])]
    optimizers = [build([param]) for param in (whole, *shards)]
    for _ in range(8):
        whole.grad = torch.randn(2, 16)
        for shard, grad in zip(shards, whole.grad.split([1, 1, 0]), strict=True):
            shard.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    return optimizers[0], whole.detach(), torch.cat(shards).detach()


@pytest.mark.parametrize(
    "kind",
    [
        getattr({"torch": torch.optim, "timm": timm.optim}[library], name)
        for library, names in abilities.ELEMENTWISE.items()
        for name in names
    ],
)
def test_each_optimizer_that_may_be_sharded_gives_the_whole_tensors_result(kind):
    optimizer, whole, joined = on_whole_and_shards(lambda params: kind(params, lr=0.01))
    assert abilities.works_on_shards(optimizer)
    assert_identical(joined, whole)


@pytest.mark.parametrize("name", ["lamb", "clion", "lars"])
def test_those_that_may_not_would_give_another(name):
    optimizer, whole, joined = on_whole_and_shards(lambda params: make(name, params))
    assert not abilities.works_on_shards(optimizer)
    assert not torch.equal(joined, whole)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_layer_decay_gives_each_parameter_timms_rate(name):
    model = timm.create_model(name)
    theirs = timm.optim.create_optimizer_v2(model, "adamw", 0.1, layer_decay=0.5).param_groups
    expected = {id(param): 0.1 * group["lr_scale"] for group in theirs for param in group["params"]}
    ours = optim.parameter_groups(model, 0.1, layer_decay=0.5)
    assert {id(param): group["lr"] for group in ours for param in group["params"]} == expected
    assert len(set(expected.values())) > 3


def test_layer_decay_finds_the_head_of_a_model_that_is_not_timms():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(13)))
    groups = optim.parameter_groups(model, 1.0, layer_decay=0.5, lr_multipliers={"12": 10})
    assert [(group["lr"], len(group["params"])) for group in groups] == [(0.25, 12), (0.5, 12), (10, 2)]
