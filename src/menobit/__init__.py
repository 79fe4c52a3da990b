"""Quantize a neural network into the most faithful file that fits a given size."""

from importlib import import_module

from wrapt import register_post_import_hook

# All other imports are lazy, since importing torch takes seconds.
from menobit.errors import MenobitError as MenobitError
lazy from menobit.algorithms.fp8_attention import fp8_attention as fp8_attention
lazy from menobit.api.analysis import analyze as analyze
lazy from menobit.api.analysis import best_group_size as best_group_size
lazy from menobit.api.analysis import bill as bill
lazy from menobit.api.analysis import group_sizes as group_sizes
lazy from menobit.api.analysis import outlier_channels as outlier_channels
lazy from menobit.api.comparison import compare as compare
lazy from menobit.api.modules import dequantize as dequantize
lazy from menobit.api.modules import quantize as quantize
lazy from menobit.api.report import Report as Report
lazy from menobit.api.tensors import linear as linear
lazy from menobit.api.tensors import quantize_activations as quantize_activations
lazy from menobit.api.tensors import quantize_tensor as quantize_tensor
lazy from menobit.api.training import convert as convert
lazy from menobit.api.training import prepare_fp8 as prepare_fp8
lazy from menobit.api.training import prepare_qat as prepare_qat
lazy from menobit.checkpoint.config import MenobitConfig as MenobitConfig
lazy from menobit.checkpoint.loading import load as load
lazy from menobit.checkpoint.saving import save as save
lazy from menobit.formats import Format as Format
lazy from menobit.formats import QuantizedTensor as QuantizedTensor
lazy from menobit.inspection.summary import inspect as inspect
lazy from menobit.pipeline.plan import Plan as Plan
lazy from menobit.pipeline.plan import plan as plan
lazy from menobit.pipeline.plan import plan_sizes as plan_sizes
lazy from menobit.pipeline.result import Result as Result
lazy from menobit.pipeline.run import run as run
lazy from menobit.pipeline.run import run_all as run_all
lazy from menobit.report.saving import write_comparison as write_comparison
lazy from menobit.report.saving import write_report as write_report
lazy from menobit.report.workbench.server import explore as explore

# These integrate with transformers and PEFT, whichever package is imported first.
register_post_import_hook(
    lambda _: import_module("menobit.api.transformers_plugin"), "transformers.quantizers.auto"
)
register_post_import_hook(
    "menobit.checkpoint.transformers_saving:wrap_saving_methods", "transformers.modeling_utils"
)
register_post_import_hook(
    "menobit.checkpoint.transformers_methods:wrap_model_methods", "transformers.modeling_utils"
)
register_post_import_hook("menobit.nn.packed_layers:patch_peft", "peft.utils")
