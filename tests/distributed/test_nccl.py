"""One GPU can hold only one NCCL rank, which still takes each strategy's whole path."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist

from trainer import amp, losses, optim
from trainer.config import optimizers
from trainer.config.train import Distributed
from trainer.distributed.replica import DataParallel, Replica
from trainer.distributed.sharding import Sharded
from trainer.distributed.world import ALONE
from trainer.optim.building import build_optimizer
from trainer.runtime import device as hardware

pytestmark = pytest.mark.gpu
POLICY = amp.Policy("O2", "float16", master_grad=True, loss_scale={"init": 64})


@pytest.fixture
def device():
    device = hardware.resolve("cuda")
    dist.init_process_group(hardware.collective_backend(device), store=dist.HashStore(), rank=0, world_size=1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield device
    dist.destroy_process_group()


def trained(replica, owned, batches, never_waits):
    optimizer = build_optimizer(optimizers.Momentum(lr=0.1, clip_norm=0.5), replica.model, owned)
    scaler, ema = amp.LossScaler(POLICY), optim.EMA(replica.owned, 0.5, optimizer=optimizer)
    labels = torch.arange(4, device="cuda")
    for step, images in enumerate(batches):
        torch.cuda.set_sync_debug_mode(2 * (never_waits and step > 1))
        try:
            with replica.batch(ends_step=True):
                loss = losses.cross_entropy(replica.forward(images), labels)
                scaler.scale(loss).backward()
            replica.update(optimizer, scaler, loss.detach())
            scaler.update()
            ema.update(scaler.skipped)
        finally:
            torch.cuda.set_sync_debug_mode(0)
    assert scaler.skipped_steps == 1
    both = (optim.fp32_state_dict(replica.owned), ema.weights)
    return [{name: replica.whole(name, value).cpu() for name, value in each.items()} for each in both]


@pytest.mark.parametrize("strategy", ["ddp", "stage1", "stage2", "stage3", "stage3+offload"])
def test_each_strategy_gives_one_processs_weights_without_waiting(device, strategy):
    model = timm.create_model("test_resnet", num_classes=4, zero_init_last=False).to(device)
    batches = torch.randn(3, 4, 3, 32, 32, device=device)
    batches[1] = torch.inf
    expected = trained(Replica(amp.decorate(copy.deepcopy(model), POLICY), POLICY), None, batches, True)
    name, _, offload = strategy.partition("+")
    if name == "ddp":
        replica = DataParallel(model, POLICY, ALONE, find_unused=False)
    else:
        replica = Sharded(model, POLICY, ALONE, Distributed(strategy=name, offload=bool(offload)))
    actual = trained(replica, replica.owned_parameters(), batches, not offload)
    # Masters that are one fp32 step apart may round to different float16 weights.
    torch.testing.assert_close(actual, expected, rtol=0, atol=torch.finfo(torch.float16).eps)
