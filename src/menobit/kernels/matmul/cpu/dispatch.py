"""Selection of the kernels for a `Layout`, and launchers that run them on tensors."""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from menobit.formats import ALL, Format
from menobit.formats.input_transform import apply_hadamard
from menobit.formats.layout import CHUNK_COLUMNS, Layout, has_float_codes
from menobit.formats.tiers import TieredLayout
from menobit.formats.trellis import Trellis
from menobit.kernels.matmul.cpu.arguments import Job, create_job
from menobit.kernels.matmul.cpu.compiler import compile_kernel
from menobit.kernels.matmul.cpu.dequantize import DequantizeKernel
from menobit.kernels.matmul.cpu.driver import run_lookup, run_matmul, run_panels, run_tiered_lookup
from menobit.kernels.matmul.cpu.inputs import InputScaling, PackKernel, StepLayout
from menobit.kernels.matmul.cpu.instructions import InstructionSet, detect_instruction_sets
from menobit.kernels.matmul.cpu.kernel import MatmulKernel
from menobit.kernels.matmul.cpu.transform import TransformKernel
from menobit.kernels.matmul.cpu.weights import get_byte_levels, has_slow_lookup
from menobit.sizes import ceil_div

_MAX_STEP_SIZE, _MIN_INT8_STEP_SIZE = 128, 16
_LARGE_BATCH = 64  # tokens; all larger batches use the same kernel
_MAX_ODD_FACTOR = 255  # of the column count; above it, an FFT is faster than a dense matrix


def supports_int8_inputs(layout: Layout, exact_levels: bool) -> bool:
    """Return whether int8 inputs are supported. `exact_levels` forbids rounding the levels."""
    codebook = layout.format.codebook
    if codebook is None or has_float_codes(layout.format):
        return False
    is_long_enough = _get_step_size(layout, _MAX_STEP_SIZE) >= _MIN_INT8_STEP_SIZE
    return is_long_enough and (get_byte_levels(codebook).is_exact or not exact_levels)


def supports_input_transform(layout: Layout) -> bool:
    """Return whether the kernels can apply the channel scales and rotation of `layout`."""
    is_fast = "signs" not in layout.sections or _get_odd_factor(layout.columns) <= _MAX_ODD_FACTOR
    return layout.columns % CHUNK_COLUMNS == 0 and is_fast


class MatmulLauncher:
    """Multiplies by matrices of one layout. Given `scaling`, inputs are quantized to int8."""

    def __init__(
        self,
        layout: Layout,
        scaling: InputScaling | None,
        transform_inputs: bool,
        has_thresholds: bool = False,
        instructions: InstructionSet | None = None,
    ) -> None:
        self._layout, self._rows, format = layout, layout.rows, layout.format
        self._instructions = instructions = instructions or detect_instruction_sets()[0]
        self._step = step = StepLayout(_get_step_size(layout, _MAX_STEP_SIZE), bool(scaling))
        self._jobs: dict[int, NDArray[np.int64]] = {}  # by token count
        job = self._job = create_job(layout)
        job[Job.RUN_PANELS] = run_panels().address
        job[Job.PACK] = compile_kernel(PackKernel(step, scaling, has_thresholds, format.is_centred))
        job[Job.TOKEN_BYTES] = job[Job.PADDED_COLUMNS] // step.columns * step.nbytes
        # Inputs above this multiple of their token's mean magnitude stay in floating point.
        job[Job.OUTLIER_RATIO] = 12 if format.codebook and format.codebook.bits <= 4 else 6
        if transform_inputs and layout.has_transform:
            kernel, self._odd_transform = _prepare_transform(layout, instructions, job)
            job[Job.TRANSFORM] = compile_kernel(kernel)

    def __call__(
        self, data: Tensor, inputs: Tensor, bias: Tensor | None, thresholds: Tensor | None = None
    ) -> Tensor:
        """Map `inputs`, `[..., padded_columns]`, to `[..., rows]`.

        All tensors must be contiguous, and all but `data` float32.
        """
        *leading, _ = inputs.shape
        outputs, token_count = inputs.new_empty(*leading, self._rows), math.prod(leading)
        job = self._jobs.get(key := min(token_count, _LARGE_BATCH))
        if run_matmul(
            self._specialize_job(key) if job is None else job,
            torch.get_num_threads(),
            token_count,
            data.data_ptr(),
            inputs.data_ptr(),
            0 if thresholds is None else thresholds.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            outputs.data_ptr(),
        ):
            raise MemoryError
        return outputs

    def _specialize_job(self, token_count: int) -> NDArray[np.int64]:
        format = _normalize_format(self._layout.format)
        kernel = _select_matmul_kernel(format, self._instructions, self._step, token_count)
        job = self._job.copy()
        job[Job.MATMUL], job[Job.LEVEL_OFFSET] = compile_kernel(kernel), kernel.level_offset
        job[Job.BLOCK_TOKENS] = kernel.block_tokens
        job[Job.BLOCKS] = ceil_div(self._layout.band_count, kernel.block_bands)
        return self._jobs.setdefault(token_count, job)


class DequantizeLauncher:
    """With `restores_basis`, it also inverts the transform of each layout, as `restore_rows`."""

    def __init__(
        self,
        layout: Layout,
        instructions: InstructionSet | None = None,
        restores_basis: bool = False,
    ) -> None:
        self._row_count, self._columns = layout.rows, layout.columns
        self._prototype = torch.empty(0, dtype=torch.float32, device="cpu")  # for `new_empty`
        self._padded_columns = layout.chunk_count * CHUNK_COLUMNS
        instructions = instructions or detect_instruction_sets()[0]

        def create_lookup_job(part: Layout, start: int = 0) -> NDArray[np.int64]:
            job, format, transform = create_job(part), _normalize_format(part.format), None
            if restores_basis and part.has_transform:
                transform, matrix = _prepare_transform(part, instructions, job)
                self._odd_transforms.append(matrix)
            step_size = _get_step_size(part, CHUNK_COLUMNS)
            kernel = DequantizeKernel(format, instructions, step_size, transform)
            job[Job.DEQUANTIZE], job[Job.DATA] = compile_kernel(kernel), start
            return job

        self._odd_transforms: list[object] = []
        if isinstance(layout, TieredLayout):
            jobs = map(create_lookup_job, layout.tiers, layout.tier_starts, strict=True)
            self._run = partial(run_tiered_lookup, np.stack(list(jobs)))
        else:
            self._run = partial(run_lookup, create_lookup_job(layout))

    def __call__(self, data: Tensor, rows: Tensor) -> Tensor:
        """Return `rows` (contiguous int64) as float32, `[*rows.shape, columns]`."""
        outputs = self._prototype.new_empty(*rows.shape, self._padded_columns)
        if not self._run(data.data_ptr(), rows.data_ptr(), rows.numel(), outputs.data_ptr()):
            raise IndexError(f"Row index out of range: the matrix has {self._row_count} rows.")
        if self._columns == self._padded_columns:
            return outputs
        return outputs[..., : self._columns].contiguous()


def _select_matmul_kernel(
    format: Format, instructions: InstructionSet, step: StepLayout, token_count: int
) -> MatmulKernel:
    # Decoding a block's weights costs about as much as two more tokens.
    shapes, codebook = instructions.block_shapes, format.codebook
    tokens, bands = min(shapes, key=lambda s: ceil_div(token_count, s[0]) * (s[0] + 2))
    # A tile saves decoding, but its reads from memory do not overlap with the multiplications.
    has_small_blocks, is_large = instructions.vector_bytes < 64, token_count >= _LARGE_BATCH
    if not step.is_integer:
        is_tiled = bool(codebook) and (token_count > tokens if has_small_blocks else is_large)
        is_tiled |= isinstance(codebook, Trellis)  # or each column would hash its quad again
        bands = 2 if tokens == 1 else bands  # a single dependency chain would stall
    elif has_slow_lookup(format, instructions):  # the tables leave few registers for sums
        is_tiled, bands = token_count > 1, 1 if tokens == 1 else bands
    else:
        is_tiled = has_small_blocks and is_large and bool(codebook and codebook.bits < 8)
        bands = min(bands, 2) if format.sub_scales else bands  # more would spill
    return MatmulKernel(format, instructions, step, tokens, bands, is_tiled)


def _prepare_transform(
    layout: Layout, instructions: InstructionSet, job: NDArray[np.int64]
) -> tuple[TransformKernel, object]:
    """Return the kernel, and an array whose address is now in `job`, for the caller to retain."""
    dtype = layout.channel_scale_dtype if "channel_scales" in layout.sections else None
    if "signs" not in layout.sections:
        return TransformKernel(instructions, dtype, False), None
    matrix = _get_odd_transform(layout.columns)  # a racing thread may replace the cached one
    job[Job.ODD_FACTOR], job[Job.ODD_TRANSFORM] = len(matrix), matrix.ctypes.data
    return TransformKernel(instructions, dtype, True), matrix


def _get_step_size(layout: Layout, maximum: int) -> int:
    """Return the most columns, up to `maximum`, that always share their scales."""
    group_size = layout.format.group_size
    is_grouped = layout.format.codebook and group_size < layout.columns
    return math.gcd(maximum, group_size if is_grouped else ALL, layout.chunk_count * CHUNK_COLUMNS)


def _normalize_format(format: Format) -> Format:
    """Reset the fields that do not affect generated code, so that formats share kernels."""
    outlier_count = min(format.outlier_count, 1)
    return replace(
        format, name="", ties="even", needs_full_blocks=False, outlier_count=outlier_count
    )


def _get_odd_factor(columns: int) -> int:
    return columns // (columns & -columns)


@cache
def _get_odd_transform(columns: int) -> NDArray[np.float32]:
    size = _get_odd_factor(columns)
    matrix = apply_hadamard(torch.eye(size, dtype=torch.float32, device="cpu"))
    return (matrix / math.sqrt(columns // size)).contiguous().numpy()
