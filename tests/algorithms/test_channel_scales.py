import torch

from menobit.algorithms.channel_scales import compute_channel_scales, compute_column_power
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats
from menobit.formats import FORMATS


def test_channel_scales_lower_loss_with_activation_outliers():
    weight, inputs, format = torch.randn(64, 256), torch.randn(4096, 256), FORMATS["q4_0"]
    inputs[:, ::16] *= 20
    factor, copy = (factor_for_formats([format], inputs.T @ inputs / 4096, 4096) for _ in range(2))
    scales = compute_channel_scales(compute_column_power(weight), factor, torch.arange(256))
    baseline = quantize_weight(weight, format, factor, 16).dequantize()
    scaled = quantize_weight(weight * scales, format, copy.rescale_inputs(scales), 16).dequantize()
    baseline_loss = factor.compute_loss(weight - baseline).sum()
    assert factor.compute_loss(weight - scaled / scales).sum() < 0.6 * baseline_loss
