"""What one rank can show of DDP: when it sends gradients, and what becomes of synced norms."""

import copy

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d, SplitBatchNorm2d
from torch import nn

from tests.support import assert_identical
from trainer import amp
from trainer.distributed import replica as replicas
from trainer.distributed.strategies import with_synced_norms
from trainer.distributed.world import ALONE
from trainer.engine.healing.replay import _keep_to_itself
from trainer.runtime.errors import UserError


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("unused", [False, True])
def test_fp32_gradients_leave_during_the_backward_pass(one_rank, monkeypatch, unused):
    engine = replicas.DistributedDataParallel
    monkeypatch.setattr(
        replicas, "DistributedDataParallel", lambda *a, **k: engine(*a, **k, bucket_cap_mb=1e-4)
    )
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    if unused:
        model[0].spare = nn.Parameter(torch.ones(1))
    policy, events = amp.Policy("O2", "float16", master_grad=True), []
    alone = amp.decorate(copy.deepcopy(model), policy)
    replica = replicas.DataParallel(model, policy, ALONE, find_unused=unused)

    def send(_state, bucket):
        events.append("sent")
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    replica.forward.register_comm_hook(None, send)
    model[0].register_forward_hook(
        lambda _, __, out: out.register_hook(lambda _: events.append("first")) and None
    )
    for size in (1, torch.inf, 1):  # The second step overflows. DDP has made its buckets after the first.
        for each in (model, alone):
            each.zero_grad()
        for ends_step in (False, True):
            images = torch.randn(4, 8) * size
            events.clear()
            with replica.batch(ends_step):
                replica.forward(images).float().square().sum().backward()
            alone(images).float().square().sum().backward()
            assert ("sent" in events) == ends_step
    assert events[: events.index("first")].count("sent") >= 3
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


def test_synced_norms_keep_their_activation_in_a_heals_trial_and_after_the_heal():
    plain = nn.Sequential(BatchNormAct2d(3, drop_layer=nn.Dropout), nn.BatchNorm2d(3))
    synced, images = with_synced_norms(copy.deepcopy(plain)), torch.randn(4, 3, 2, 2)
    trial = replicas.Replica(synced, amp.Policy("O0")).plain_copy(synced.state_dict())
    _keep_to_itself(trial, synced, [])
    outputs = []
    for model in (plain, trial, with_synced_norms(synced)):
        torch.manual_seed(0)
        outputs.append(model(images))
    assert_identical(outputs[1:], [outputs[0]] * 2)
    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in synced)


def test_a_norm_whose_forward_would_be_dropped_is_refused():
    with pytest.raises(UserError, match="sync_batch_norm: SplitBatchNorm2d has a forward of its own"):
        with_synced_norms(nn.Sequential(SplitBatchNorm2d(3)))
