"""Tries a new model on two images, and refuses one that would train to a wrong result.

The trial runs on the CPU, in fp32. It builds a twin of the model, as loading a checkpoint would. Only the
twin runs in training mode, so nothing changes in the model that is to be trained.
"""

import contextlib
import dataclasses
import functools
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import optim
from trainer.compat.torch_private import Convolution, buffer_table, load_weights
from trainer.config.losses import CrossEntropyLoss, CustomLoss, LossConfig, loss_terms
from trainer.config.model import ModelConfig
from trainer.models import tracing
from trainer.models.classifier import Classifier
from trainer.models.factory import place
from trainer.models.tracing import differ
from trainer.runtime.errors import UserError, first_few, first_line, is_out_of_memory
from trainer.runtime.user_code import own_traceback

# A batch of another size takes other kernels, and a model may run them in 16 bits. So an answer may then
# differ by this share of the largest output.
_ROUNDING_IN_ANOTHER_BATCH = 0.1
# A parameter with no larger value, such as a head of zeros, hides the layers before it.
_FAINT = 1e-3
# Passes for a model that draws random numbers in evaluation. They may have no effect, or a rare one.
_REPEATS = 10

_MAKE_IN_INIT = "Make each layer in __init__, and keep several in an nn.ModuleList or nn.ModuleDict."
_REGISTER = "Make a tensor an nn.Parameter if it is to be trained, or else give it to register_buffer."


class _MistakeError(Exception):
    """What is wrong with the model, and how to mend it."""


def try_model(classifier: Classifier, config: ModelConfig, loss: LossConfig, multilabel: bool) -> None:
    """Raises a `UserError` that names the model's mistake and its place.

    `classifier` is on the CPU, and `config` is what a checkpoint would hold.
    """
    with _trying(classifier, "model"):
        trial = _Trial(classifier, config)
        in_training = trial.require_trained_weights()
        in_evaluation = trial.require_the_same_answers()
        trial.require_independent_images(in_evaluation)
        trial.require_logits(in_evaluation, loss, multilabel, training=False)
        if in_training is not None:
            trial.require_logits(in_training, loss, multilabel, training=True)


def try_teacher(classifier: Classifier, config: ModelConfig) -> None:
    """The part of `try_model` that matters for a model that only gives its logits for training batches."""
    with _trying(classifier, "distill.model"):
        trial = _Trial(classifier, config)
        trial.require_logits(trial.require_the_same_answers(), CrossEntropyLoss(), False, training=False)


@contextlib.contextmanager
def _trying(classifier: Classifier, key: str) -> Iterator[None]:
    """Undoes what the block changes, and reports its errors under the section `key`."""
    way_out = f"To use the model as it is, set {key}.trial=false."
    try:
        with _generators_kept(), torch.compiler.set_stance("force_eager"), _awakened(classifier):
            yield
    except _MistakeError as mistake:
        raise UserError(f"{key}: {mistake}\n{way_out}") from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{key}: it fails on random images ({first_line(error)}).{own_traceback(error)}\n{way_out}"
        ) from None


class _Trial:
    """Each `require` method raises a `_MistakeError`. Only then is the model traced, to find the place."""

    def __init__(self, original: Classifier, config: ModelConfig) -> None:
        self.original, wanted = original, original.preprocessing
        # A dark image and a bright one still differ after pooling.
        self.pixels = torch.randint(128, original.blank_pixels().shape, dtype=torch.uint8)
        self.pixels[1] += 128
        self._gains: dict[str, float] = {}
        parameters = dict(original.model.named_parameters(remove_duplicate=False))
        self._weights = {
            name: value.detach() if name in parameters else value.clone()
            for name, value in optim.fp32_state_dict(original.model, shared=True).items()
        }
        config = config.without_args("pretrained", "checkpoint_path")
        with _loading():
            twin = Classifier.restore(
                config, original.classes, wanted, self._weights, wanted.size, "its file"
            )
        model = place(twin.model, original.device, original.channels_last)
        self.twin = dataclasses.replace(original, model=model)
        self._expected = self._outputs(original, self.pixels)

    def require_trained_weights(self) -> Tensor | None:
        """The optimizer must know each weight that the outputs depend on. Returns those of training mode."""
        model = self.twin.model
        known = {id(each): each for each in (*model.parameters(), *model.buffers())}
        plain = tracing.plain_tensors(model)  # before the pass, from which the model may keep activations
        try:
            outputs = self._outputs(self.twin, self.pixels, training=True)
        except Exception:  # It may need more images, or other ranks. A real fault shows in the first step.
            outputs = None
        if outputs is not None:
            self._require_known(outputs, known, plain)
            self._require_running_statistics()
        # What the twin keeps of this pass from here on, a checkpoint would lose.
        with _loading():
            load_weights(model, self._weights)
        return outputs

    def _require_known(self, outputs: Tensor, known: dict[int, Tensor], plain: tracing.Named) -> None:
        if not outputs.requires_grad and any(each.requires_grad for each in known.values()):
            raise _MistakeError(
                "its outputs have no gradient. Does forward end in detach(), argmax() or torch.no_grad()?"
            )
        if not (strays := [each for each in tracing.leaves_of(outputs) if id(each) not in known]):
            return
        ids = {id(each) for each in strays}
        ids |= {id(each) for each, _ in plain.values() if ids & set(map(id, tracing.leaves_of(each)))}
        if names := list(dict.fromkeys(name for key, (_, name) in plain.items() if key in ids)):
            raise _MistakeError(
                f"{first_few(names)} would be neither trained nor saved, since torch finds no layer or "
                f"parameter there. {_MAKE_IN_INIT} Make a tensor an nn.Parameter, after any arithmetic on "
                "it, and keep several in an nn.ParameterList."
            )
        if any(isinstance(each, nn.Parameter) for each in strays):
            calls = self._calls(self.twin, self.pixels, training=True)
            call = next((each for each in calls if each.parameters - known.keys()), None)
            raise _MistakeError(
                f"it uses weights that are made inside forward, or kept outside the model{_at(call)}. "
                f"They would be neither trained nor saved. {_MAKE_IN_INIT}"
            )

    def _require_running_statistics(self) -> None:
        """After a pass in training mode, a batch norm of the model's own must have changed its variances."""
        norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
        modules = [
            each for each in self.twin.model.modules() if each.training and not isinstance(each, norms)
        ]
        ones = {id(each) for module in modules for each in module.buffers(recurse=False) if (each == 1).all()}
        for call in self._calls(self.twin, self.pixels, training=True) if ones else ():
            # A norm that is frozen on purpose has a weight and a bias, and neither is a parameter.
            is_frozen = len(call.inputs) > 3 and not call.parameters
            if call.name == "batch_norm" and ones.intersection(call.inputs[1:3]) and not is_frozen:
                raise _MistakeError(f"it never normalises, at {call}. Give it training=self.training.")

    def require_the_same_answers(self) -> Tensor:
        """Twice, and after a checkpoint. Returns the outputs of evaluation mode."""
        generators = _state_of_generators()
        outputs = self._outputs(self.twin, self.pixels)
        agrees = not differ(outputs, self._expected)
        if not agrees or _state_of_generators() != generators:
            self._require_repeatable(outputs)
        if not agrees:
            calls = (self._calls(each, self.pixels) for each in (self.original, self.twin))
            call, plain = tracing.first_difference(*calls), tracing.plain_tensors(self.twin.model)
            names = [plain[each][1] for each in (call.inputs if call else ()) if each in plain]
            raise _MistakeError(
                f"loaded from a checkpoint, it would give other answers{_at(call)}. "
                f"{first_few(names) or 'Something that it uses'} is not saved, and is random or changes in "
                f"training. {_REGISTER} {_MAKE_IN_INIT}"
            )
        return outputs

    def _require_repeatable(self, outputs: Tensor) -> None:
        if not any(differ(self._outputs(self.twin, self.pixels), outputs) for _ in range(_REPEATS)):
            return
        first = self._calls(self.twin, self.pixels)
        others = (
            tracing.first_difference(first, self._calls(self.twin, self.pixels)) for _ in range(_REPEATS)
        )
        call = next(filter(None, others), None)
        advice = "Draw random numbers, and change what the model remembers, only if self.training."
        if call and "dropout" in call.name:
            advice = "Give a dropout function training=self.training."
        raise _MistakeError(
            f"in evaluation mode, it gives one image different answers{_at(call)}. {advice} {_MAKE_IN_INIT}"
        )

    def require_independent_images(self, in_a_pair: Tensor) -> None:
        """The second image must get the same answer alone. The first may well, as in a recurrent layer."""
        image, expected = self.pixels[1:], in_a_pair[1:]
        alone = self._require_a_batch_of_one(image, expected.shape)
        if not differ(alone, expected):
            return
        self._require_repeatable(in_a_pair)
        beside_itself = self._outputs(self.twin, self.pixels[[1, 1]])[:1]
        if differ(beside_itself, expected) or differ(alone, expected, _ROUNDING_IN_ANOTHER_BATCH):
            call = tracing.first_mixing(self._calls(self.twin, self.pixels), self._calls(self.twin, image))
            advice = "Check its dim, or batch_first: the images of a batch lie along dimension 0."
            if call and "batch_norm" in call.name:
                advice = f"Batch norm needs running statistics, and training=self.training. {_MAKE_IN_INIT}"
            raise _MistakeError(
                f"in evaluation mode, an image's answer depends on the others in its batch{_at(call)}. "
                + advice
            )

    def _require_a_batch_of_one(self, image: Tensor, shape: torch.Size) -> Tensor:
        try:
            if (alone := self._outputs(self.twin, image)).shape == shape:
                return alone
            problem = f"its output has the shape {list(alone.shape)}, not {list(shape)}"
        except Exception as error:
            problem = first_line(error)
        with tracing.Trace(self.twin.model) as trace, contextlib.suppress(Exception):
            self._outputs(self.twin, image)
        if call := tracing.lost_batch(self._calls(self.twin, self.pixels), trace.calls):
            cause = f". It loses the batch's dimension at {call}. Use flatten(1), or name the dimension."
        else:
            cause = f"{_at(trace.failure)}. Take the size of a batch from the input."
        raise _MistakeError(f"it fails on a batch of one image ({problem}){cause}")

    def require_logits(self, outputs: Tensor, loss: LossConfig, multilabel: bool, training: bool) -> None:
        """Unless the loss reads probabilities, the outputs must be free to give any score from 0 to 1."""
        activation, outputs = loss.activation_for(multilabel), outputs.detach().float()
        own_terms = [term for term in loss_terms(loss) if isinstance(term, CustomLoss)]
        ones = torch.ones(len(outputs))
        is_log_softmax = not differ(outputs.exp().sum(1), ones)
        if (
            training
            and not is_log_softmax
            and any(term._target_.endswith("nn.NLLLoss") for term in own_terms)
        ):
            raise _MistakeError("NLLLoss needs a model that ends in log_softmax. Or set loss=cross_entropy.")
        is_bounded = outputs.abs().max() <= 1 or outputs.min() >= 0 or outputs.max() <= 0
        if activation == "none" or not is_bounded:
            return
        with tracing.Trace(self.twin.model) as trace:
            traced = self._outputs(self.twin, self.pixels, training)
        call = tracing.last_step(trace.calls, id(traced))
        ending = call.name if call else ""
        if outputs.min() >= 0 and not differ(outputs.sum(1), ones):
            ending = "softmax"
        elif is_log_softmax:
            ending = "log_softmax"
        harmful = {"softmax", "sigmoid", "hardsigmoid"}
        advice = "Return the values from before that step."
        if own_terms:
            advice += " If your loss reads probabilities, set loss.activation=none."
        else:
            # Softmax undoes a log-softmax, and needs no negative values. A sigmoid does neither.
            harmful |= {"tanh", "log_softmax", "log_sigmoid", "relu"} if activation == "sigmoid" else {"tanh"}
            advice += " Or set loss=bce_probability." if "sigmoid" in ending else ""
        if ending in harmful:
            raise _MistakeError(
                f"its outputs come from {ending}{f' in {call.place}' if call else ''}. The loss and the "
                f"scores apply {activation} to them, so no answer could be sure. {advice}"
            )

    def _outputs(self, classifier: Classifier, pixels: Tensor, training: bool = False) -> Tensor:
        """One pass, in which each layer's output is scaled to a size of about 1.

        Deep in an untrained network, the image would otherwise be lost beside the biases.
        """
        classifier.model.train(training)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(training))
            # There is no backward pass, so the graph need not keep any activation.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.size, torch.zeros))
            for name, layer in classifier.model.named_modules():
                if isinstance(layer, nn.Linear | Convolution):
                    stack.enter_context(layer.register_forward_hook(functools.partial(self._scale, name)))
            return classifier(pixels)

    def _scale(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        if name not in self._gains:  # Every pass must use the same factors.
            size = float(output.detach().float().abs().mean())
            self._gains[name] = 1 / size if size > 1e-30 else 1.0
        return output * self._gains[name]

    def _calls(self, classifier: Classifier, pixels: Tensor, training: bool = False) -> list[tracing.Call]:
        """The calls to torch in one pass, up to any error."""
        with tracing.Trace(classifier.model) as trace, contextlib.suppress(Exception):
            self._outputs(classifier, pixels, training)
        return trace.calls


def _at(call: tracing.Call | str | None) -> str:
    return f", at {call}" if call else ""


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (UserError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise _MistakeError(
            f"once saved, it could not be loaded: {' '.join(str(error).split()).rstrip('.')}. Build the same "
            "layers each time, and keep their state in parameters and buffers."
        ) from None


@contextlib.contextmanager
def _awakened(classifier: Classifier) -> Iterator[None]:
    """Gives the faint parameters values, as training would. Afterwards the model is as it was."""
    model = classifier.model
    model.train()
    trained = [each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    faint = [(each, each.data) for each in trained if each.numel() and each.data.abs().max() <= _FAINT]
    tables = [buffer_table(module) for module in model.modules()]
    buffers = [(table, name, value) for table in tables for name, value in table.items() if value is not None]
    try:
        for param, values in faint:
            param.data = torch.randn_like(values) / 10
        for table, name, value in buffers:
            table[name] = value.clone()
        yield
    finally:
        model.train()
        for param, values in faint:
            param.data = values
        for table, name, value in buffers:
            table[name] = value
        model.eval()


def _state_of_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
