"""FP8 training: a linear layer whose three matmuls take FP8 operands and sum in float32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import Format, parse_format


class Fp8Recipe(NamedTuple):
    inputs: Format
    weights: Format
    gradients: Format


FP8_RECIPES = {
    "e5m2": Fp8Recipe(*map(parse_format, ("fp8-e4m3", "fp8-e4m3", "fp8-e5m2"))),
    "block": Fp8Recipe(*map(parse_format, ("fp8-e4m3-g128", "fp8-e4m3-b128", "fp8-e4m3-g128"))),
}


def _multiply_fp8(left: Tensor, left_format: Format, right: Tensor, right_format: Format) -> Tensor:
    """Return `left @ right.T`. Tiles lie along the summed axis, so each matmul requantizes."""
    with torch.autocast(left.device.type, enabled=False):
        left = quantize_nearest(left.float(), left_format).dequantize()
        return left @ quantize_nearest(right.float(), right_format).dequantize().T


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        return _multiply_fp8(x, recipe.inputs, weight, recipe.weights).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), recipe = ctx.saved_tensors, ctx.recipe
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _multiply_fp8(grad, recipe.gradients, weight.T, recipe.weights).to(x)
        if ctx.needs_input_grad[1]:
            grad_weight = _multiply_fp8(grad.T, recipe.gradients, x.T, recipe.inputs).to(weight)
        return grad_x, grad_weight, None


class Fp8Linear(nn.Linear):
    recipe: Fp8Recipe

    def forward(self, input: Tensor) -> Tensor:
        if not input.numel():
            return super().forward(input)
        rows = _Fp8Matmul.apply(input.reshape(-1, self.in_features), self.weight, self.recipe)
        outputs = rows.view(*input.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)
