"""Each private name still does what we rely on. A failure here says which one a new version changed."""

import argparse
import ctypes
import inspect
import os
import re

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from tests.support import ROOT, assert_identical
from trainer.commands import cli
from trainer.compat import dynamo_private, hydra_private, python_private, timm_private
from trainer.compat import torch_private as private


class Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_the_stack_of_modes():
    x = torch.ones(1)
    with Watching() as outer:
        assert (private.mode_count(), private.mode_at(0)) == (1, outer)
        with private.unseen_by_modes():
            x.neg()
        with private.modes_set_aside(), Watching() as inner:
            x.abs()
        private.push_mode(private.pop_mode())
        x.exp()
    assert (outer.seen, inner.seen) == ([private.TensorBase.exp], [private.TensorBase.abs])


def test_ddp_lets_go_of_a_model():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layer, reduced = nn.Linear(2, 2), []
        engine = nn.parallel.DistributedDataParallel(layer)

        def reduce(_state, bucket):
            reduced.append(bucket)
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        engine.register_comm_hook(None, reduce)
        engine(torch.ones(2)).sum().backward()
        output = engine(torch.ones(2))
        private.stop_reducing(engine)
        output.sum().backward()
        assert len(reduced) == 1
    finally:
        torch.distributed.destroy_process_group()


def test_a_dispatch_mode_sees_a_cast():
    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x = [], torch.ones(1)
    with Noting():
        x.half()
    assert seen == [private.CAST_OP]


def test_the_state_of_autocast_transforms_and_autograd():
    x, seen = torch.ones(2, 2, requires_grad=True), []
    with torch.autocast("cpu"):
        assert private.any_autocast_is_on()
        with private.autocast_suspended():
            assert (x @ x).dtype == torch.float32
    x.register_hook(lambda _: seen.append(private.in_backward_pass()))
    x.sum().backward()
    torch.vmap(lambda row: seen.append(private.in_functorch_transform()) or row)(x)
    assert seen == [True, True]
    assert not (
        private.any_autocast_is_on() or private.in_backward_pass() or private.in_functorch_transform()
    )


def test_operators():
    logits, labels = torch.randn(3, 4), torch.tensor([0, 1, 2])
    assert_identical(
        private.cross_entropy_loss(logits, labels, None, 1, -100, 0.1),
        F.cross_entropy(logits, labels, label_smoothing=0.1),
    )
    with pytest.warns(UserWarning, match="reduce"):
        assert private.legacy_reduction(False, True) == "sum"
    assert (private.OP_NAMESPACES[0].lstm, private.OP_NAMESPACES[1].linear) == (torch.lstm, F.linear)
    assert all(
        isinstance(op, private.LIBRARY_OP_TYPES) for op in (torch.ops.aten.neg_, torch.ops.aten.neg_.default)
    )
    assert private.schema_of(torch.ops.aten.neg_.default).arguments[0].alias_info.is_write


def test_attention():
    operands = [torch.randn(1, 2, 4, 8, requires_grad=True) for _ in range(3)]
    expected = F.scaled_dot_product_attention(*operands)
    assert private.attention_backend(*operands) == SDPBackend.FLASH_ATTENTION.value
    result, log_sums = private.cpu_attention(*operands, 0.0, False, scale=None)
    grads = private.cpu_attention_backward(expected, *operands, result, log_sums, 0.0, False, scale=None)
    torch.testing.assert_close(
        (result, *grads), (expected, *torch.autograd.grad(expected, operands, expected))
    )


def test_ops_on_lists():
    values = [torch.zeros(4)]
    private.foreach_copy_(values, [torch.ones(4, dtype=torch.float16)])
    private.foreach_add_(values, values)
    private.foreach_mul_(values, torch.tensor(3.0))
    private.foreach_div_(values, torch.tensor(2.0))
    assert private.foreach_norm(private.foreach_sub(values, [torch.ones(4)]))[0] == 4


@pytest.mark.parametrize(("hastened", "expected"), [(False, ["early", "late"]), (True, ["late", "early"])])
def test_a_hastened_backward_runs_once_it_can(hastened, expected):
    late, early, arrived = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    late.register_hook(lambda _: arrived.append("late"))
    early.register_hook(lambda _: arrived.append("early"))
    cast = late.double()
    if hastened:
        private.hasten_backward(cast)
    (early.exp() * cast).backward()
    assert arrived == expected


def test_tensors():
    x = torch.zeros(4)
    before, view = private.version_of(x), x[1:]
    view.add_(1)
    assert private.version_of(x) == before + 1
    assert (private.is_view(view), private.is_view(x)) == (True, False)
    identities = [private.storage_identity(each.untyped_storage()) for each in (x, view, x.clone())]
    assert identities[0] == identities[1] != identities[2]
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    assert private.local_shard(DTensor) is DTensor._local_tensor


def test_a_modules_tables():
    layer = nn.Conv1d(1, 1, 1)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("passing", torch.ones(1), persistent=False)
    private.buffer_table(layer)["kept"] = private.parameter_table(layer)["bias"] = None
    assert (layer.kept, layer.bias, private.saved_buffer_names(layer)) == (None, None, ["kept"])
    assert vars(layer)[private.PARAMETER_TABLE] is private.parameter_table(layer)
    assert list(private.child_table(nn.Sequential(layer, layer)).values()) == [layer, layer]
    hooks = layer.register_forward_pre_hook(print), layer.register_forward_hook(print)
    assert private.forward_hook_tables(layer) == tuple({hook.id: print} for hook in hooks)
    assert isinstance(nn.ConvTranspose3d(1, 1, 1), private.Convolution)


def test_a_modules_methods():
    layer = nn.Conv2d(1, 1, 1)
    private.replace_convolution(layer, lambda *operands: operands)
    assert layer("input") == ("input", layer.weight, layer.bias)
    private.before_data_parallel(layer, print)
    (name,) = (name for name, value in vars(layer).items() if value is print)
    assert f"module.{name}()" in inspect.getsource(nn.parallel.replicate)


@pytest.mark.filterwarnings("error")
def test_optimizers():
    inner = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(inner, 1)
    private.mark_stepped(inner)
    scheduler.step()
    assert private.optimizer_states(timm.optim.Lookahead(inner))[-1] is inner.state


def test_a_loaders_workers_can_be_killed_quietly():
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    (worker,) = private.loader_workers(batches)
    private.stop_watching_workers(batches)
    worker.kill()
    worker.join()
    private.shut_down_workers(batches)
    assert worker.exitcode == -9


def test_the_compiler():
    def broken(graph, inputs):
        raise KeyError

    with pytest.raises(dynamo_private.BackendCompilerFailed) as failed:
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1))
    assert isinstance(failed.value.inner_exception, KeyError)
    skipped = lambda x: x + 2  # noqa: E731
    dynamo_private.skip_code(skipped.__code__)
    assert torch.compile(skipped, backend=broken)(torch.ones(1)) == 3
    assert dynamo_private.get_overridable_functions() is dynamo_private.get_overridable_functions()
    with dynamo_private.config.patch(recompile_limit=3, accumulated_recompile_limit=4):
        assert dynamo_private.config.recompile_limit == 3
    assert all(__import__(name.rstrip(".")) for name in dynamo_private.COMPILED_CODE)


def test_hydra_and_python(monkeypatch):
    assert hydra_private.FileConfigSource.scheme() == "file"
    assert isinstance(hydra_private.SourcesRegistry.instance().types, dict)
    monkeypatch.setenv("AMPCLAS_PROBE", "1")
    assert os.fsdecode(python_private.raw_environment[os.environ.encodekey("AMPCLAS_PROBE")]) == "1"
    assert python_private.frame_above(0) is inspect.currentframe()


def test_dispatch_modes_and_the_profiler_can_be_told():
    assert (private.dispatch_mode_count(), private.is_profiling()) == (0, False)
    with torch.profiler.profile(), private.TorchDispatchMode():
        assert (private.dispatch_mode_count(), private.is_profiling()) == (1, True)


def test_forward_mode_and_batched_gradients_can_be_told():
    with torch.autograd.forward_ad.dual_level():
        assert private.in_forward_mode()
    assert not private.in_forward_mode()
    x, batched = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: batched.append(private.is_batched_by_autograd(grad)))
    torch.autograd.grad(x * 2, x, torch.eye(2), is_grads_batched=True)
    torch.autograd.grad(x * 2, x, torch.ones(2))
    assert batched == [True, False]


def test_torchs_extension_is_a_library_and_amx_is_allowed_only_where_there_is_one():
    assert ctypes.CDLL(private.TORCH_EXTENSION).PyInit__C
    assert private.system_allows_amx() <= bool(torch.cpu.get_capabilities().get("amx_tile"))


def test_a_command_starts_where_argparse_checks_help_texts_as_in_python_3_14(monkeypatch, capsys):
    """Without `hydra_private.mend_argument_parser`, Hydra fails as it builds its parser."""
    if not hasattr(argparse.ArgumentParser, "_check_help"):
        add = argparse.ArgumentParser.add_argument

        def check_help(parser, action):
            if not isinstance(action.help or "", str):
                raise ValueError("badly formed help string")

        def add_and_check(parser, *names, **options):
            parser._check_help(add(parser, *names, **options))

        monkeypatch.setattr(argparse._ActionsContainer, "_check_help", check_help, raising=False)
        monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_and_check)
    with pytest.raises(SystemExit) as exited:
        cli.run("infer", ["--hydra-help"])
    assert exited.value.code == 0
    assert "Install or Uninstall shell completion" in capsys.readouterr().out
    with pytest.raises(ValueError, match="badly formed"):  # The user's own parsers are still checked.
        argparse.ArgumentParser().add_argument("--other", help=object())


def test_weights_without_a_version_are_loaded_as_current_ones():
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, weights, prefix, metadata, *rest):
            self.told = metadata["version"]
            super()._load_from_state_dict(weights, prefix, metadata, *rest)

    model = nn.Sequential(Versioned(1, 1))
    private.load_weights(model, {"0.bias": torch.ones(1)}, strict=False)
    assert (model[0].told, model[0].bias.item()) == (7, 1)


def test_timm_reads_the_settings_in_a_folder(tmp_path):
    text = '{"architecture": "resnet18", "model_args": {"width": 2}, "pretrained_cfg": {"crop_pct": 0.5}}'
    (tmp_path / "config.json").write_text(text)
    card, architecture, args = timm_private.saved_in(str(tmp_path))
    assert (card["crop_pct"], architecture, args) == (0.5, "resnet18", {"width": 2})


@pytest.mark.parametrize("kept", [True, False])
def test_the_compiler_takes_no_note_of_casts_that_are_kept(monkeypatch, kept):
    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppKernel

    notes = []
    monkeypatch.setattr(CppKernel, "cache_dtype_convert", lambda *arguments: notes.append(arguments))
    dynamo_private.keep_casts_on_a_cpu.__wrapped__()
    with config.patch(emulate_precision_casts=kept):
        CppKernel.cache_dtype_convert("kernel", "cast")
    assert notes == ([] if kept else [("kernel", "cast")])


def test_a_rank_can_join_the_reductions_that_are_left(tmp_path, monkeypatch):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        engine, sent = nn.parallel.DistributedDataParallel(nn.Linear(3, 2)), []
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: sent.append(tensor.tolist()))
        private.finish_reducing(engine, started=1)
        assert sent == []
        private.finish_reducing(engine, started=0)
        assert sent == [[0.0] * 8]
    finally:
        torch.distributed.destroy_process_group()


def test_every_name_in_compat_is_tested_here_and_none_is_imported_elsewhere():
    sources = {path: path.read_text() for path in (ROOT / "trainer").rglob("*.py")}
    defined = [
        name
        for path, text in sources.items()
        if path.name.endswith("_private.py")
        for name in re.findall(r"(?m)^(?:def )?([A-Za-z]\w*)(?:[(:]| =)", text)
    ]
    used = set(re.findall(r"private\.(\w+)", (ROOT / "tests/compat/test_private_names.py").read_text()))
    assert set(defined) - used == set()
    # ruff finds private attributes, but not private imports.
    imports = re.compile(r"(?m)^\s*(from|import) (torch|hydra|omegaconf|timm)\b.*[ .]_[A-Za-z]")
    assert [
        path for path, text in sources.items() if "compat" not in path.parts and imports.search(text)
    ] == []
