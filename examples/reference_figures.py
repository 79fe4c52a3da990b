"""Print the textbook figures on quantization error, each computed with a few menobit calls."""

import torch

import menobit

GROUP = [
    *(0.343, 0.614, -0.743, -0.325, 0.351, -0.390, 0.321, 0.704),
    *(-0.600, -0.223, 0.297, -0.518, 0.249, 0.692, -0.536, -0.127),
]


def sample_tensors():
    """Return weights, inputs, activations with 3 outlier channels, and weights with 1% outliers."""
    torch.manual_seed(0)
    weights, inputs, activations = torch.randn(256, 512), torch.randn(512, 64), torch.randn(64, 512)
    activations[:, [7, 133, 401]] *= 60
    is_outlier = torch.rand(weights.shape, generator=torch.Generator().manual_seed(1)) < 0.01
    return weights, inputs, activations, torch.where(is_outlier, 20 * weights, weights)


def compute_percent_error(actual, reference):
    return 100 * float((actual - reference).norm() / reference.norm())


def compute_matmul_error(weights, inputs, format, **options):
    dequantized = menobit.quantize_tensor(weights, format, **options).dequantize()
    return compute_percent_error(dequantized @ inputs, weights @ inputs)


def iterate_integer_rows(weights, inputs):
    for bits in (8, 6, 4, 3):
        name = f"int{bits}-f32"
        step = menobit.quantize_tensor(weights, name, clip="search").scales
        yield (
            bits,
            compute_matmul_error(weights, inputs, name),
            100 * menobit.analyze(weights, name).predicted,
            compute_matmul_error(weights, inputs, f"{name}-g64"),
            float(step * (2 ** (bits - 1) - 1) / weights.std()),
            compute_matmul_error(weights, inputs, name, clip="search"),
        )


def iterate_float_rows(weights, outlier_weights, inputs):
    for label, values in (("W", weights), ("W with 1% outliers", outlier_weights)):
        formats = ("int8-f32", "int8-g64-f32", "fp8-e4m3", "fp8-e5m2")
        errors = (compute_matmul_error(values, inputs, format) for format in formats)
        yield label, float(values.abs().max() / values.std()), *errors


def iterate_activation_rows(weights, activations):
    for label, name, threshold in (
        ("Per tensor", "int8-tensor", None),
        ("Per tensor, outlier columns in float", "int8-tensor", 6.0),
        ("LLM.int8", "llm.int8", None),
    ):
        dequantized = menobit.quantize_activations(activations, name, threshold=threshold)
        yield label, compute_percent_error(dequantized @ weights.T, activations @ weights.T)


def iterate_attention_rows():
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 4, 256, 128, generator=generator)
    for outlier_count in (0, 1, 4):
        q, k = (
            torch.cat([6 * x[..., :outlier_count], x[..., outlier_count:]], -1)
            for x in (query, key)
        )
        reference = torch.nn.functional.scaled_dot_product_attention(q, k, value)
        errors = [
            compute_percent_error(
                menobit.fp8_attention(q, k, value, format=format, rotate=rotate), reference
            )
            for format in ("fp8-e4m3-row", "int8-row")
            for rotate in (False, True)
        ]
        yield outlier_count, *errors


def iterate_storage_rows():
    for group in (1, 2, 4, 8, 16, 32, 64):
        bill = menobit.bill(64, f"int4-g{group}")
        yield group, bill.bits_per_weight, bill.bytes, bill.ratio


def iterate_smallest_groups(vector, ceiling):
    for bits in (2, 3, 4, 5, 6, 8):
        choices = menobit.group_sizes(vector, f"int{bits}", ceiling)
        yield bits, choices[0].group if choices else "none"


def print_table(title, header, rows):
    lines = [header, *([f"{c:.2f}" if isinstance(c, float) else str(c) for c in r] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print("  ".join(map(str.rjust, line, widths, strict=True)))


def main():
    weights, inputs, activations, outlier_weights = sample_tensors()
    sigma, reference = weights.std(), weights @ inputs
    header = ["Bits", "Per tensor", "Predicted", "Groups of 64", "Best clip (σ)", "Clipped"]
    print_table("Error of W·x, in per cent", header, iterate_integer_rows(weights, inputs))
    quantized_outputs = menobit.quantize_tensor(weights, "int4-f32").dequantize() @ inputs
    wrong_fraction = ((quantized_outputs - reference).abs() > reference.abs()).float().mean()
    maxima = 7 * menobit.quantize_tensor(weights, "int4-g64-f32").scales
    print(
        f"At 4 bits per tensor, the error exceeds the magnitude in {wrong_fraction:.1%} of outputs."
    )
    absmax, group_rms = weights.abs().max() / sigma, maxima.square().mean().sqrt() / sigma
    print(f"max|W| is {absmax:.2f}σ, and the groups' maxima have an RMS of {group_rms:.2f}σ.")
    print("At 2 bits:", menobit.analyze(weights, "int2-f32"))

    rows = iterate_activation_rows(weights, activations)
    print_table("Error of X·Wᵀ with X at 8 bits", ["Scales", "Per cent"], rows)
    peaks = menobit.outlier_channels(activations)
    print(
        "Outlier channels:", ", ".join(f"{channel} ({peak:.1f})" for channel, peak in peaks.items())
    )
    header = ["Weights", "max/σ", "int8", "int8-g64", "E4M3", "E5M2"]
    print_table("Eight-bit floats", header, iterate_float_rows(weights, outlier_weights, inputs))
    header = ["Channels 6× as large", "E4M3", "Rotated", "int8", "Rotated"]
    print_table("Error of attention at 8 bits, in per cent", header, iterate_attention_rows())

    print_table(
        "64 weights at 4 bits",
        ["Group", "Bits per weight", "Bytes", "Ratio"],
        iterate_storage_rows(),
    )
    for name in ("int4-g16", "int4-g16-keep1", "int4-g16-offset"):
        print(f"{name}: {menobit.bill(64, name)}")
    rows = iterate_smallest_groups(weights[0, :64], 5)
    print_table("Smallest group within 5 bits per weight", ["Bits", "Group"], rows)
    analysis = menobit.analyze(GROUP, "int4-g16-away")
    print("\nOne group's codes:", *menobit.quantize_tensor(GROUP, "int4-g16-away").codes.tolist())
    print(f"Mean squared error {analysis.mean_squared:.6f}, largest error {analysis.largest:.3f}")


if __name__ == "__main__":
    main()
