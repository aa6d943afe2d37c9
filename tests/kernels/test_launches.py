import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainer import amp, optim

update_triton = pytest.importorskip(
    "trainer.kernels.optimizers.update_triton", reason="Triton has no build here"
)


class Recorder(TorchDispatchMode):
    """Lists torch's ops and our launches, but not what Triton's interpreter does inside a launch."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    def watch(self, monkeypatch, name):
        kernel = getattr(update_triton, name)
        run = kernel.run

        def recorded(*args, **kwargs):
            before = len(self.calls)
            run(*args, **kwargs)
            self.calls[before:] = [name]

        monkeypatch.setattr(kernel, "run", recorded)


def calls_in_a_step(tensors, device, overflow):
    params = [nn.Parameter(torch.ones(5, device=device).half()) for _ in range(tensors)]
    optimizer = optim.AdamW([{"params": [param]} for param in params], clip_norm=1.0)
    scaler = amp.LossScaler(amp.Policy(dtype="float16"))
    for _ in range(2):  # The first step builds the tables.
        scaler.scale(torch.ones((), device=device))
        for param in params:
            param.grad = torch.full_like(param, torch.inf if overflow else 1)
        with pytest.MonkeyPatch.context() as patch, Recorder() as recorder:
            recorder.watch(patch, "norm_kernel")
            recorder.watch(patch, "update_kernel")
            scaler.step(optimizer)
            scaler.update()
    assert scaler.skipped_steps == 2 * overflow
    # The address table is uploaded only if the allocator moved the gradients.
    return [
        call for call in recorder.calls if call not in ("lift_fresh", "_to_copy", "_pin_memory", "is_pinned")
    ]


@pytest.mark.parametrize("overflow", [False, True])
def test_a_step_is_two_launches_with_no_read_and_no_op_per_tensor(unchecked_triton_device, overflow):
    few, many = (calls_in_a_step(tensors, unchecked_triton_device, overflow) for tensors in (2, 12))
    assert few == many
    assert [call for call in many if call.endswith("_kernel")] == ["norm_kernel", "update_kernel"]
    assert not {"_local_scalar_dense", "item", "is_nonzero", "nonzero"} & set(many)
