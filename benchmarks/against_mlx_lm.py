"""Convert a model with mlx-lm's methods, run menobit at the same bytes, and score them all.

python benchmarks/against_mlx_lm.py DIRECTORY --text FILE [--method NAME --calibration FILE]

Outputs stay in DIRECTORY, and those that exist are not made again. mlx-lm's calibrated methods read
--calibration instead of the text that they would download, and menobit uses its built-in text.

On Linux, a CPU core does about 1e9 multiply-adds a second in MLX. With --float32 and OpenBLAS in
LD_PRELOAD, the dense matmuls of GPTQ, AWQ and the dynamic method are over ten times faster.
"""

import argparse
import contextlib
import importlib
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from scoring import print_row

import menobit

GPTQ_BITS = (2, 4, 8)  # mlx-lm's GPTQ packs no other width
SEQUENCE_LENGTH, DWQ_VALIDATION_COUNT = 512, 4
MODULES = {
    "plain": "mlx_lm.convert",
    "gptq": "mlx_lm.quant.gptq",
    "awq": "mlx_lm.quant.awq",
    "dwq": "mlx_lm.quant.dwq",
    "dynamic": "mlx_lm.quant.dynamic_quant",
}


def list_method_arguments(method: str, bits: int) -> list[str]:
    """Each method keeps its defaults, except those that would make it larger than `plain`."""
    arguments = {
        "plain": f"-q --q-bits {bits}",
        "gptq": f"--bits {bits} --fallback-bits {bits}",
        "awq": f"--bits {bits} --embed-bits {bits} --embed-group-size 64",
        "dwq": f"--bits {bits} --max-seq-length {SEQUENCE_LENGTH}",
        "dynamic": f"--target-bpw {bits + 0.5} --low-bits {bits - 1} --high-bits {bits + 1}",
    }
    return arguments[method].split()


def load_calibration(options: argparse.Namespace, method: str, tokenizer, *_, **__):
    """Replace the method's `load_data`, and return what that would."""
    ids = tokenizer.encode(options.calibration.read_text("utf-8"))
    count = options.sequences + DWQ_VALIDATION_COUNT
    if (stride := len(ids) // count) < SEQUENCE_LENGTH:
        sys.exit(f"{options.calibration} needs {count * SEQUENCE_LENGTH:,} tokens.")
    sequences = [ids[i * stride : i * stride + SEQUENCE_LENGTH] for i in range(count)]
    if method != "dwq":
        return mx.array(sequences[: options.sequences])
    samples = [(sequence, 0) for sequence in sequences]
    return samples[: options.sequences], samples[options.sequences :]


def calibrate_in_float32(module) -> None:
    """Make the method load float32 weights, and save its result in the model's own dtype."""
    load, save, dtypes = module.load, module.save, []

    def load_float32(*arguments, **options):
        model, *others = load(*arguments, **options)
        dtypes.append(tree_flatten(model.parameters())[0][1].dtype)
        model.set_dtype(mx.float32)
        return model, *others

    def save_original_dtype(output, original, model, *others):
        model.set_dtype(dtypes[0])
        save(output, original, model, *others)

    module.load, module.save = load_float32, save_original_dtype


def run_mlx_lm(options: argparse.Namespace, method: str, bits: int, output: Path) -> None:
    """Run the method's own command, in this process."""
    module = importlib.reload(importlib.import_module(MODULES[method]))  # undoes earlier patches
    if method != "plain":
        module.load_data = partial(load_calibration, options, method)
        if options.float32:
            calibrate_in_float32(module)
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    paths = ["--hf-path" if method == "plain" else "--model", model, "--mlx-path", str(output)]
    sys.argv = [method, *paths, *list_method_arguments(method, bits)]
    # The dynamic method writes its sensitivities into the working directory.
    with contextlib.redirect_stdout(sys.stderr), contextlib.chdir(output.parent):
        module.main()


def run_menobit(options: argparse.Namespace, size: int, output: Path) -> None:
    plan = menobit.plan(options.model, output, runtime="mlx", size=size, effort=options.effort)
    menobit.run(plan)


def create_output(output: Path, create: Callable[[Path], None]) -> Path:
    if not output.exists():
        start = time.process_time()
        create(output)
        print(f"{output.name}: {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)
    return output


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="for the outputs of one model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--bits", type=int, action="append", help="default: 3 and 4")
    add("--method", action="append", default=[], choices=[*MODULES][1:], help="beside plain")
    add("--calibration", type=lambda text: Path(text).resolve(), help="a text file for --method")
    add("--sequences", type=int, default=64, help=f"of {SEQUENCE_LENGTH} tokens, for --method")
    add("--float32", action="store_true", help="run --method in float32")
    add("--effort", default="default", help="menobit's")
    add("--text", type=Path, action="append", help="a file to score on; without one, only convert")
    add("--windows", type=int, default=24)
    options = parser.parse_args()
    if options.method and not options.calibration:
        parser.error("--method needs --calibration")
    return options


def main() -> None:
    options, outputs = parse_options(), []
    (directory := options.directory.resolve()).mkdir(parents=True, exist_ok=True)
    for bits in options.bits or (3, 4):
        for method in ("plain", *options.method):
            if method != "gptq" or bits in GPTQ_BITS:
                convert = partial(run_mlx_lm, options, method, bits)
                outputs.append(create_output(directory / f"{bits}-bit-{method}", convert))
        size = menobit.inspect(directory / f"{bits}-bit-plain").bytes
        output = directory / f"{bits}-bit-menobit-{options.effort}"
        outputs.append(create_output(output, partial(run_menobit, options, size)))
    settings = {"windows": options.windows, "answers": False}
    scores = {
        text.stem: menobit.compare(options.model, outputs, text=text, **settings)
        for text in options.text or ()
    }
    print_row("Output", "Bytes", *(f"KL, {name}" for name in scores), is_header=True)
    for index, output in enumerate(outputs):
        losses = (f"{results[index].kl:.4f}" for results in scores.values())
        print_row(output.name, f"{menobit.inspect(output).bytes:,}", *losses)


if __name__ == "__main__":
    main()
