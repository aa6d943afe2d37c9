"""Takes stock model families through a training step under every policy, and compares with fp32."""

import argparse
import itertools
import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from trainer import amp, losses, optim
from trainer.config.model import LibraryModel
from trainer.diagnosis.subject import Sample, Subject
from trainer.diagnosis.trial import Bench, gradient_error, relative_error
from trainer.models.factory import logits_of
from trainer.runtime.errors import first_line

CLASSES = 10

# The smallest member of each family. A number after @ is its image size, if 64 will not do.
FAMILIES = {
    "torchvision": """resnet18 alexnet squeezenet1_1 densenet121 googlenet shufflenet_v2_x0_5 mobilenet_v2
        mobilenet_v3_small mnasnet0_5 efficientnet_b0 regnet_y_400mf convnext_tiny swin_t swin_v2_t
        vit_b_32""",
    "timm": """test_vit test_nfnet test_efficientnet_evos test_efficientnet_gn test_byobnet test_mambaout
        convnextv2_atto eva02_tiny_patch14_224@56 xcit_nano_12_p16_224 efficientvit_b0 efficientvit_m0@224
        mobilevit_xxs mobilevitv2_050 mobilenetv4_conv_small ghostnet_050 lcnet_035 rexnet_100 repvgg_a0
        resnest14d skresnet18 ecaresnet26t dla46_c poolformer_s12 pvt_v2_b0 pit_ti_224 levit_128s@224
        coat_lite_tiny edgenext_xx_small fastvit_t8 resmlp_12_224 gmlp_ti16_224 starnet_s050 fasternet_t0
        convit_tiny cait_xxs24_224@32 maxvit_pico_rw_256""",
}
MODELS = [f"{source}/{entry}" for source, entries in FAMILIES.items() for entry in entries.split()]
POLICIES = [
    amp.Policy(*settings)  # type: ignore[arg-type]
    for settings in itertools.product(("O1", "O2"), ("float16", "bfloat16"), (True, False))
]


class Outcome(NamedTuple):
    problems: list[str]
    errors: dict[
        str, tuple[float, float]
    ]  # by dtype: the worst relative error of the output and of the gradients


def check(entry: str) -> Outcome:
    torch.manual_seed(0)
    source: Any
    source, _, rest = entry.partition("/")
    name, _, side = rest.partition("@")
    size = (int(side or 64),) * 2
    model = LibraryModel(source=source, name=name).build(CLASSES, 3, size)  # type: ignore[arg-type]
    for param in model.parameters():
        if param.dim() == 2 and not param.any():
            nn.init.normal_(param, std=0.02)  # A head of zeros would hide every error before it.
    sample = Sample(torch.randn(4, 3, *size), torch.arange(4), seed=0)
    bench, outcome = Bench(Subject(model.train(), losses.CrossEntropy(), [sample], None)), Outcome([], {})
    for policy in POLICIES:
        label = f"{policy.level} {policy.dtype} use_promote={policy.use_promote}"
        try:
            trial = bench.run(policy)
            if trial.fault:
                op = trial.trace.ops[trial.fault.op]
                outcome.problems.append(f"{label}: {trial.fault.kind} at {op.name} in {op.module}")
            output = relative_error(trial.trace.outputs[""], trial.reference.outputs[""])
            before = outcome.errors.get(policy.dtype, (0.0, 0.0))
            outcome.errors[policy.dtype] = (
                max(before[0], output),
                max(before[1], gradient_error(trial.trace, trial.reference)),
            )
            decorated = bench.subject.under(policy)
            if not takes_a_step(bench.subject, decorated, policy, trial.loss_scale):
                outcome.problems.append(f"{label}: the step was skipped")
            forward_on_fake_cuda(decorated, sample.images.shape)
        except Exception as error:
            outcome.problems.append(f"{label}: {first_line(error)}")
    return outcome


def takes_a_step(subject: Subject, model: nn.Module, policy: amp.Policy, scale: float) -> bool:
    optimizer = optim.Momentum(model.parameters())
    (subject.forward(model, policy, subject.samples[0]) * scale).backward()
    optimizer.step(loss_scale=torch.tensor(scale))
    return not optimizer.skipped


@torch.no_grad()
def forward_on_fake_cuda(model: nn.Module, shape: torch.Size) -> None:
    """It needs no GPU, and raises the dtype errors that only CUDA's kernels have."""
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {name: torch.empty(t.shape, dtype=t.dtype, device="cuda") for name, t in tensors.items()}
        output = logits_of(torch.func.functional_call(model, fakes, torch.empty(shape, device="cuda")))
    if (output.device.type, output.shape) != ("cuda", (shape[0], CLASSES)):
        raise ValueError(f"the output on fake CUDA tensors is {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="such as timm/resnet18 or timm/levit_128s@224"
    )
    entries, failures = parser.parse_args().models, 0
    print(f"{'relative error of output, gradients':40}{'float16':>20}{'bfloat16':>20}")
    for entry in entries:
        problems, errors = check(entry)
        print(
            f"{entry:40}"
            + "".join(f"{output:11.1e}{gradients:9.1e}" for output, gradients in errors.values())
        )
        print("".join(f"    {problem}\n" for problem in problems), end="", flush=True)
        failures += bool(problems)
    print(f"{len(entries) - failures} of {len(entries)} families pass.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
