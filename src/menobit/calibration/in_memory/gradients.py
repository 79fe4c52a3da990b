"""The gradients at every matrix of a module, from one backward pass for each batch."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from menobit.algorithms.sampling import sample_logit_gradient
from menobit.calibration.in_memory.batches import Batch, compute_outputs
from menobit.calibration.in_memory.parameters import require_gradients
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.interfaces import BackwardEvent, Logits, LookupGradient, OutputGradient
from menobit.nn.attention import list_input_modules
from menobit.nn.matrices import WeightMatrix


def compute_backward_events(
    structure: ModuleStructure, batch: Batch, generator: torch.Generator
) -> list[BackwardEvent]:
    """Raise if the model cannot be differentiated, or if any gradient is not finite."""
    events = [*_iterate_events(structure, batch, generator)]
    for event in events:
        if not isinstance(event, Logits) and not event.gradient.sum().isfinite():
            raise FloatingPointError(f"Non-finite gradient at {event.name}.")
    return events


def _iterate_events(
    structure: ModuleStructure, batch: Batch, generator: torch.Generator
) -> Iterator[BackwardEvent]:
    """The loss is KL if the model returns logits, and otherwise its outputs' relative error.

    The curvature of either is the mean square of a gradient that starts from random noise.
    """
    model, matrices, head = structure.model, structure.matrices.values(), structure.head
    calls: list[tuple[WeightMatrix, nn.Module, Tensor, Tensor]] = []
    input_rms = defaultdict[WeightMatrix, float](lambda: 1.0)

    def record(matrix: WeightMatrix, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if not (args and torch.is_tensor(args[0]) and torch.is_tensor(output) and output.numel()):
            return None
        if isinstance(module, nn.Identity):  # before a matrix inside `nn.MultiheadAttention`
            input_rms[matrix] = float(args[0].detach().float().square().mean().sqrt()) or 1.0
        elif output.requires_grad and _is_plain_call(matrix, module, args[0], output):
            calls.append((matrix, module, args[0].detach().to(structure.device), output))
            return output.clone()  # the model may change it in place
        return None

    parameters = [matrix.parameter for matrix in matrices]
    with require_gradients(parameters), ExitStack() as hooks:
        for matrix in matrices:
            owners = matrix.owners if matrix.name in structure.embeddings else []
            tables = [module for module, _ in owners if isinstance(module, nn.Embedding)]
            for module in (*list_input_modules(matrix), *tables):
                hooks.enter_context(module.register_forward_hook(partial(record, matrix)))
        outputs, is_logits = compute_outputs(model, batch)
        if not (outputs := [output for output in outputs if output.requires_grad]):
            return
        # A common factor keeps the noise within float16's range.
        sample_noise = partial(_sample_relative_noise, scale=max(map(Tensor.numel, outputs)) ** 0.5)
        sample = sample_logit_gradient if is_logits else sample_noise
        called = {matrix for matrix, *_ in calls}
        uncalled = [matrix for matrix in matrices if matrix not in called]
        leaves = [*(output for *_, output in calls), *(matrix.parameter for matrix in uncalled)]
        noises = [sample(output, generator) for output in outputs]
        gradients = list[Any](torch.autograd.grad(outputs, leaves, noises, allow_unused=True))
    for index, gradient in enumerate(gradients):  # float16 would underflow when it is squared
        gradients[index] = gradient if gradient is None else gradient.to(structure.device).float()
    if is_logits and any(m.name == head and m.shape[0] == outputs[0].shape[-1] for m in matrices):
        yield Logits(outputs[0].detach().flatten(0, -2))
    del outputs, noises

    for (matrix, module, inputs, output), gradient in zip(calls, gradients, strict=False):
        if gradient is None:
            continue
        if isinstance(module, nn.Embedding):
            lookups = matrix.parameter[inputs.to(output.device)].float()
            gain = float((output.detach().float().norm() / lookups.norm()).nan_to_num(1))
            ids = batch.remove_padding(inputs[..., None]).flatten()
            rows = gain * batch.remove_padding(gradient).reshape(len(ids), -1)
            yield LookupGradient(matrix.name, rows, ids)
        elif matrix.kind == "convolution":
            rows = gradient.movedim(matrix.channel_axis, -1).reshape(1, -1, matrix.shape[0])
            yield OutputGradient(matrix.name, rows)
        else:
            gradient, inputs = batch.remove_padding(gradient), batch.remove_padding(inputs)
            has_sink = structure.is_causal and gradient.ndim == 3 and gradient.shape[1] > 1
            if not has_sink:
                gradient, inputs = (x.reshape(1, -1, x.shape[-1]) for x in (gradient, inputs))
            weighting = None if matrix.name == head else inputs
            yield OutputGradient(matrix.name, gradient, weighting, has_sink)
    # No hook sees these layers' outputs. A weight's gradient is the output's times the input.
    for matrix, gradient in zip(uncalled, gradients[len(calls) :], strict=True):
        if gradient is not None:
            columns = matrix.orient_weight(gradient.to_dense()).flatten(1).T.float()
            scale = len(columns) ** 0.5 * input_rms[matrix]
            yield OutputGradient(matrix.name, columns[None] / scale)


def _is_plain_call(matrix: WeightMatrix, module: nn.Module, inputs: Tensor, output: Tensor) -> bool:
    """Return whether a layer, which may be a subclass, did what its base class does."""
    row_count, column_count = matrix.shape
    if not isinstance(module, nn.Embedding):
        has_rows = output.ndim == inputs.ndim and output.shape[matrix.channel_axis] == row_count
        return has_rows and matrix.has_shared_inputs
    if inputs.is_floating_point() or output.shape != (*inputs.shape, column_count):
        return False
    rows = matrix.parameter.detach()[inputs.long().clamp(0, row_count - 1)].flatten().float()
    return bool(torch.cosine_similarity(rows, output.detach().flatten().float(), dim=0) > 0.999)


def _sample_relative_noise(output: Tensor, generator: torch.Generator, scale: float) -> Tensor:
    norm = float(output.detach().float().norm()) or 1.0
    return (torch.randn(output.shape, generator=generator) * (scale / norm)).to(output)
