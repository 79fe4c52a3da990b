"""A decoder of stored matrices, written from docs/checkpoint.md alone."""

import math
import re
from pathlib import Path

import numpy as np
import torch

SPECIFICATION = (Path(__file__).parents[1] / "docs" / "checkpoint.md").read_text()
DTYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32,
    "fp8-e4m3": torch.float8_e4m3fn, "nvfp4": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2,
    "mxfp4": torch.float8_e8m0fnu,
}  # fmt: skip
# Bits, levels (a table name or the minimum), group size, whether it has offsets, sub-scale bits.
FIXED_FORMATS = {
    "nf4": (4, "NF4", 64, False, 0), "nvfp4": (4, "E2M1", 16, False, 0),
    "mxfp4": (4, "E2M1", 32, False, 0), "q4_0": (4, -8, 32, False, 0),
    "q8_0": (8, -127, 32, False, 0), "q5_1": (5, 0, 32, True, 0), "q2_k": (2, 0, 16, True, 4),
    "q4_k": (4, 0, 32, True, 6), "q3_k": (3, -4, 16, False, 6), "q6_k": (6, -32, 16, False, 8),
    "iq4_nl": (4, "IQ4", 32, False, 0), "iq4_xs": (4, "IQ4", 32, False, 6),
}  # fmt: skip


def decode_matrix(group, data):
    """Decode the bytes `data` of a manifest entry `group`, without using any menobit code."""
    name, shape, end = group["format"], group["shape"], 0
    rows, channels, columns = shape[0], shape[1], math.prod(shape[1:])
    r, c = np.indices((rows, columns))
    bands, chunks = -(-rows // 16), -(-columns // 32)

    def read_section(count, dtype, alignment=4):
        nonlocal end
        bits = dtype if isinstance(dtype, int) else 8 * dtype.itemsize
        start = end + -end % alignment
        end = start + -(-count * bits // 8)
        if isinstance(dtype, int):
            fields = np.unpackbits(data[start:end], bitorder="little")[: count * bits]
            return fields.reshape(count, bits) @ 2 ** np.arange(bits)
        return torch.tensor(data[start:end]).view(dtype).double().numpy() if count else np.zeros(0)

    def read_tile_values(dtype, width):
        n, j = -(-columns // width), c // width
        if height == 1:
            return read_section(bands * 16 * n, dtype)[(r // 16 * n + j) * 16 + r % 16]
        return read_section(-(-rows // height) * n, dtype)[r // height * n + j]

    def match_option(pattern, default=None):
        return match[1] if (match := re.search(pattern, name)) else default

    family, has_zero_points = match_option(r"^(fp8-e\dm\d|\w+)"), "-asym" in name
    bits, has_offsets = int(match_option(r"^int(\d)", 8)), "-offset" in name
    defaults = bits, 0 if has_offsets or has_zero_points else -(2 ** (bits - 1)), columns
    bits, levels, width, has_offsets, sub_bits = FIXED_FORMATS.get(
        family, (*defaults, has_offsets, 0)
    )
    width = int(match_option(r"-(?:g|b\d+x|b)(\d+)(?:-|$)", width))
    is_by_row = family in FIXED_FORMATS or match_option(r"-(row|g\d+)")
    height = int(match_option(r"-b(\d+)", 1 if is_by_row else 2**31))
    scale_type = match_option(r"-(f16|bf16|f32)", "f32" if family[:3] in ("fp8", "nf4") else "f16")
    scale_type = DTYPES[family if family.endswith("fp4") else scale_type]

    read_section(2 * ("static" in group.get("activations", "")), torch.float32)
    channel_scales = read_section(channels, torch.float16) if "channel_scales" in group else 1
    signs = 1 - 2 * read_section(channels, 1) if "rotation" in group else None
    indices = read_section(outlier_count := int(match_option(r"-keep(\d+)", 0)), 32)
    outliers = read_section(outlier_count, torch.float16)
    step, offset = read_section(1, torch.float32) if family == "nvfp4" else 1, 0
    if family not in ("f16", "bf16", "f32"):
        step = step * read_tile_values(scale_type, 256 if sub_bits else width)
    if has_offsets:
        offset = read_tile_values(scale_type, 256 if sub_bits else width)
    zero_point = read_tile_values(bits, width) if has_zero_points else 0
    if sub_bits:
        step = step * (
            read_tile_values(sub_bits, width) - (0 if has_offsets else 2 ** (sub_bits - 1))
        )
        offset = offset * read_tile_values(sub_bits, width) if has_offsets else 0
    if family in DTYPES and not family.endswith("fp4"):
        floats = read_section(bands * chunks * 512, DTYPES[family], 64)
        level = floats[(r // 16 * 32 * chunks + c) * 16 + r % 16]
    else:
        raw = read_section(bands * chunks * 64 * bits, 8, 64).astype(object)
        first = (r // 16 * chunks + c // 32) * 64 * bits + 4 * (r % 16) + c % 4
        word = sum(raw[first + 64 * byte] << 8 * byte for byte in range(bits))
        codes = (word >> (c % 32 // 4 * bits) & (2**bits - 1)).astype(int)
        level = read_levels(levels)[codes] if isinstance(levels, str) else codes + levels
    assert end == len(data)

    weights = (level - zero_point) * step + offset
    weights.flat[indices] = outliers
    weights = np.moveaxis(weights.reshape(shape), 1, -1)
    if signs is not None:
        weights = weights @ create_rotation(channels) * signs
    return np.moveaxis(weights / channel_scales, -1, 1)


def read_levels(name):
    row = re.search(rf"^\| {name} \| (.*) \|$", SPECIFICATION, re.MULTILINE)[1]
    return np.array(row.replace("−", "-").split(","), dtype=float)


def create_rotation(size):
    if size % 2 == 0:
        return np.kron(create_rotation(size // 2), [[1, 1], [1, -1]]) / math.sqrt(2)
    angles = 2 * np.pi * np.outer(range(size), range(size)) / size
    return (np.cos(angles) + np.sin(angles)) / math.sqrt(size)
