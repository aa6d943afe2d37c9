"""Eager, compiled and exported graphs make the same decisions."""

import io
import itertools
from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from benchmarks import zoo
from benchmarks.cpu_step import saved_activation_bytes
from tests.support import assert_identical
from trainer import amp, losses, optim
from trainer.models.recompute import recompute_activations


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Tricky(nn.Module):
    """Each line holds something that the compiler shows a mode differently, or not at all."""

    def __init__(self):
        super().__init__()
        self.conv, self.act, self.norm = nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.LayerNorm(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, 8)

    def forward(self, x):
        x = self.act(self.conv(F.pad(x, (1, 1))))
        x = 1 / (2 ** (1 - F.hardsigmoid(x)) + F.sigmoid(x)) * F.tanh(x)
        x = self.norm(x.flatten(2).mT)
        x = self.attention(x, x, x)[0]
        with torch.autocast("cpu", enabled=False):
            x = x @ x.mT @ x
        return self.head(x.masked_fill(x > 100, -1e9)).mean(1)


POLICIES = [
    amp.Policy("O0"),
    amp.Policy("OD", "bfloat16"),
    amp.Policy("O1", "float16", custom_white_list=["softmax", "sigmoid"]),
    amp.Policy("O2", "float16", custom_black_list=["hardswish", "hardsigmoid", "tanh", "pad", "linear"]),
    amp.Policy("O2", "bfloat16", use_promote=False, master_grad=True, fp32_modules=["norm"]),
]


def outcome(model, call, x):
    model.zero_grad()
    output = call(x)
    output.float().square().sum().backward()
    return [output, *(param.grad for param in model.parameters())]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: f"{policy.level}-{policy.dtype}")
def test_a_compiled_graph_computes_what_eager_does(policy):
    model, x = amp.decorate(Tricky(), policy), torch.randn(2, 3, 5, 5)
    # This backend runs the traced ops as they are, so any other decision would show in the bits.
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_identical(outcome(model, compiled, x), outcome(model, model, x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_models_own_graph_break_casts_nothing_twice(backend):
    policy = amp.Policy(
        "O2", "bfloat16", use_promote=False, fp32_modules=["conv"], custom_black_list=["linear"]
    )

    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(3, 2)

        def forward(self, x):
            x = self.conv(x)
            torch._dynamo.graph_break()
            return self.head(x)

    model, x = amp.decorate(Broken(), policy), torch.randn(2, 3, 5, 5)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: f"{policy.level}-{policy.dtype}")
def test_an_exported_graph_has_the_eager_statistics(policy):
    model, x = amp.decorate(Tricky(), policy).eval(), torch.randn(2, 3, 5, 5)
    with amp.collect_operator_stats() as eager:
        model(x)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    file.seek(0)
    exported = amp.graph_operator_stats(torch.export.load(file))
    assert (exported.counts, exported.promote_decided) == (eager.counts, eager.promote_decided)


def test_a_black_listed_hardswish_is_fp32_in_every_graph_of_mobilenet():
    policy = amp.Policy("O2", "float16", custom_black_list=["hardswish"])
    whole, x = timm.create_model("mobilenetv3_small_050"), torch.randn(2, 3, 32, 32)
    # These layers end with the first block that has hardswish. Tracing the later ones only takes longer.
    model = nn.Sequential(whole.conv_stem, whole.bn1, *whole.blocks[:2], whole.blocks[2][0]).eval()
    for module in model.modules():
        module.inplace = False
    with amp.collect_operator_stats() as eager:
        amp.decorate(model, policy)(x)
    graphs = [torch.export.export(model, (x,)).graph]
    torch.compile(model, fullgraph=True, backend=lambda module, _: graphs.append(module.graph) or module)(x)
    for graph in graphs:
        nodes = [
            node for node in graph.nodes if node.op == "call_function" and "hardswish" in str(node.target)
        ]
        dtypes = Counter(node.meta.get("val", node.meta.get("example_value")).dtype for node in nodes)
        assert dtypes == {torch.float32: eager.counts["hardswish"]["float32"]} == {torch.float32: 3}


def test_compiled_training_compiles_once_and_still_undoes_a_skipped_step():
    policy = amp.Policy("O2", "float16", loss_scale={"init": 64, "growth_interval": 2})
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    optimizer, scaler = optim.AdamW(model.parameters()), amp.LossScaler(policy)
    amp.decorate(model, policy, optimizer)
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, backend=counter)
    def forward(images):
        with amp.auto_cast(policy):
            return losses.cross_entropy(model(images), torch.arange(3))

    means = []
    for size in (1, 1, 1e6, 1):
        for factor in (1, size):
            scaler.scale(forward(torch.randn(3, 1, 4, 4) * factor)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        means.append(model[1].running_mean.clone())
    assert (counter.frame_count, scaler.skipped_steps) == (1, 1)
    assert [torch.equal(a, b) for a, b in itertools.pairwise(means)] == [False, True, False]


RECOMPUTED = {
    "flat": lambda: nn.Sequential(
        *(
            layer
            for c in (3, 8)
            for layer in (nn.Conv2d(c, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout())
        )
    ),
    "residual": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))),
    "resnet": lambda: timm.create_model("test_resnet", channels=(32, 8, 8, 8), zero_init_last=False),
    "vit": lambda: timm.create_model("test_vit", img_size=32, depth=2),
}


# Tracing takes seconds for each block, so only the smaller models are compiled, at one level each.
@pytest.mark.parametrize(
    ("name", "level", "compiled"),
    [
        *itertools.product(["flat", "resnet", "vit"], ["O1", "O2"], [False]),
        ("flat", "O2", True),
        ("residual", "O1", True),
        ("vit", "O2", True),
    ],
)
def test_recomputing_activations_changes_no_gradient_or_statistic(name, level, compiled):
    x, results, saved = torch.randn(16, 3, 32, 32), [], []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = amp.decorate(RECOMPUTED[name](), amp.Policy(level, "bfloat16", custom_black_list=["gelu"]))
        if recompute:
            recompute_activations(model)
        call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        results.append([outcome(model, call, x), [buffer.clone() for buffer in model.buffers()]])
        saved.append(saved_activation_bytes(model, x))
    assert_identical(*results)
    assert saved[1] < 0.8 * saved[0]


def test_a_recomputed_block_with_a_graph_break_counts_its_batch_once():
    class Broken(nn.BatchNorm1d):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x).sin()

    model = amp.decorate(nn.Sequential(nn.Linear(3, 3), Broken(3)), amp.Policy("O2"))
    recompute_activations(model)
    torch.compile(model, backend="aot_eager")(torch.randn(4, 3)).sum().backward()
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    "entry", ["torchvision/squeezenet1_1", "timm/test_vit", "timm/test_efficientnet_gn", "timm/test_nfnet"]
)
def test_small_members_of_the_zoo(entry):
    assert entry in zoo.MODELS
    assert zoo.check(entry).problems == []
