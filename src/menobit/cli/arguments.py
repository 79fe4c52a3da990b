"""The command's arguments. This module does not import torch, so that `--help` is fast."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from menobit.cli.strict_parser import BooleanOnce, StrictParser
from menobit.data.locations import Location
from menobit.runtimes import RUNTIMES

type _AddCommand = Callable[..., argparse.ArgumentParser]

_MODEL_HELP = "a Hugging Face model name, or a directory"
_DEVICE_HELP = "cpu, cuda, cuda:N or mps (default: cuda if available, or else cpu)"
_TEMPLATE_HELP = "an F16 GGUF of MODEL, to take the metadata and tensor names from"
_LLAMA_CPP_HELP = (
    "a llama.cpp checkout whose converter to use (default: a pinned one, fetched once)"
)
_CONTEXT_HELP = "the number of tokens in the KV cache, as in 8192 or 32k (default: 4k)"
_SIZE_HELP = (
    "maximum size of the weight file: 700MB, 4GiB, or that of a llama-quantize preset such as "
    "Q4_K_M; may be repeated, with {size} in OUT"
)
_BITS_HINT = "For several outputs, repeat --size, with {size} in the output's name."
_KL_LIMIT_HELP = "exit with status 3 if the mean KL divergence is higher"
_MAX_KL_HELP = f"the smallest file within this KL; beside another size option, {_KL_LIMIT_HELP}"
_RUNTIME_HELP = f"one of {', '.join(RUNTIMES)} (default: inferred from OUT)"
_ARITHMETIC_HELP = "torch: int8 (default), float or exact; mlx: bfloat16, float16 or float32"
_KERNELS_HELP = (
    "vllm: all (default), for 2 to 8 bits; marlin, for the 4 and 8 bits that SGLang also runs; or "
    "portable, for what SGLang and CPUs both run"
)
_LENGTH_HELP = "the length of each calibration sequence, as in 256 or 4k (default: 512)"
_TEXT_HELP = (
    "a file (text, JSON, JSON lines, CSV, Parquet or Arrow, compressed or not), a directory, or a "
    "hub data set as OWNER/NAME[:CONFIG][:SPLIT]; may be repeated"
)
_COLUMN_HELP = "the column that holds the text or chat (default: inferred); twice for a text pair"
_EXAMPLE = """example:
  menobit quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 91MB -o smol.gguf"""


def create_parser() -> argparse.ArgumentParser:
    description = "Quantize a model to the most faithful file that fits a given size."
    parser = StrictParser(prog="menobit", description=description)
    parser.add_argument("--version", action="version", version=f"menobit {version('menobit')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for define_command in (_define_quantize, _define_compare, _define_inspect, _define_explore):
        define_command(partial(commands.add_parser, allow_abbrev=False))
    return parser


def _define_quantize(add_command: _AddCommand) -> None:
    parser = add_command(
        "quantize",
        help="quantize a language model into a verified file or directory",
        description="Quantize a language model, reload the output, and report its KL divergence.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("-o", "--output", required=True, metavar="OUT", help="a .gguf file, or a directory")

    add = parser.add_argument_group("size (one of these; with none, a size is chosen)").add_argument
    add("--size", action="append", help=_SIZE_HELP)
    add("--bits", type=float, repeat_hint=_BITS_HINT, help="the file's bits per model parameter")
    add("--fit", metavar="MEMORY", help="maximum size of the weights and the KV cache together")
    add("--context", metavar="TOKENS", help=f"for --fit: {_CONTEXT_HELP}")
    add("--max-kl", type=float, metavar="KL", help=_MAX_KL_HELP)
    add("--format", metavar="NAME", help="one format for all block matrices: q4_k, int4-g64")

    add = parser.add_argument_group("target").add_argument
    add("--for", dest="runtime", metavar="RUNTIME", help=_RUNTIME_HELP)
    add("--activations", metavar="NAME", help="quantize the layers' inputs too: int8, fp8, nvfp4")
    add("--kv-cache", metavar="NAME", help="vllm: fp8, to calibrate the KV cache's scales")
    add("--tensor-parallel", type=int, metavar="N", help="vllm: the number of GPUs to shard over")
    add("--arithmetic", metavar="NAME", help=_ARITHMETIC_HELP)
    add("--kernels", metavar="NAME", help=_KERNELS_HELP)

    add = parser.add_argument_group("method").add_argument
    add("--effort", choices=("fast", "default", "max"), help="higher is slower, with a lower KL")
    _add_text_options(add, "--calibration", f"your own data: {_TEXT_HELP}")
    add("--calibration-length", metavar="TOKENS", help=_LENGTH_HELP)
    add(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_parse_override,
        metavar="GLOB=FORMAT",
        help="fix the format of some matrices, as in 'down_proj=q6_k'; may be repeated",
    )
    add(
        "--reparameterize",
        action=BooleanOnce,
        help="fold channel scales, rotate the residual stream and rescale the head: a lower KL, "
        "but adapters, draft models and control vectors made for the original no longer fit",
    )
    add("--keep-stream", action="store_true", help="for --reparameterize: no residual rotation")
    add("--recipe", metavar="FILE", help="replay the recipe of an earlier run, edited or not")
    add("--llama-cpp", metavar="PATH", help=_LLAMA_CPP_HELP)
    add("--template", metavar="FILE", help=_TEMPLATE_HELP)

    add = parser.add_argument_group("execution").add_argument
    add("--dry-run", action="store_true", help="print the plan and its costs, and exit")
    add("--device", help=_DEVICE_HELP)
    add("--memory", metavar="SIZE", help="memory limit, as in 8GB (default: the free memory)")
    add(
        "--work-dir", metavar="DIR", help="for the state of an unfinished run (default: beside OUT)"
    )
    add("--seed", type=int, help="the random seed for calibration (default: 0)")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--json", action="store_true", help="print the plan or the result as JSON")
    add("-v", "--verbose", action="store_true", help="log each layer's error to standard error")
    _add_source_options(parser)


def _define_compare(add_command: _AddCommand) -> None:
    parser = add_command(
        "compare",
        help="score quantized models from any tool against the original",
        description="Measure each candidate's KL divergence from the original model.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"the original: {_MODEL_HELP}, or a 16-bit GGUF file")
    candidate_help = "a GGUF file or a model directory, from any tool"
    add("candidates", nargs="+", metavar="CANDIDATE", help=candidate_help)
    _add_text_options(add, "--text", f"{_TEXT_HELP} (default: bundled text)")
    add("--windows", type=int, default=24, metavar="N", help="sequences to score (default: 24)")
    add("--context", metavar="TOKENS", help="the sequence length, as in 256 or 2k (default: 512)")
    add(
        "--answers",
        action=BooleanOnce,
        help="generate sample answers (default: if it fits, and is small or --thorough)",
    )
    add(
        "--thorough",
        action="store_true",
        help="also measure the KL on the original's own answers, and the KL of bfloat16 itself",
    )
    add("--runtime", metavar="NAME", help="llama.cpp, to run GGUF files in llama.cpp itself")
    add("--max-kl", type=float, metavar="KL", help=_KL_LIMIT_HELP)
    add("--device", help=_DEVICE_HELP)
    add("--json", action="store_true", help="print a list with an object for each candidate")
    add("--html", metavar="FILE", help="also write an HTML report")
    add("--llama-cpp", metavar="PATH", help=_LLAMA_CPP_HELP)
    add("--template", metavar="FILE", help=_TEMPLATE_HELP)
    _add_source_options(parser)


def _define_inspect(add_command: _AddCommand) -> None:
    add = add_command(
        "inspect",
        help="show a stored model's size breakdown and memory requirement",
        description="Itemize a stored model's bytes and memory, from its headers alone.",
    ).add_argument
    add("path", metavar="PATH", help="a GGUF file, or a model directory")
    add("--context", metavar="TOKENS", help=_CONTEXT_HELP)
    add("--tensors", action="store_true", help="list every tensor, not one row per name pattern")
    add("--json", action="store_true", help="print the inspection as JSON")


def _define_explore(add_command: _AddCommand) -> None:
    parser = add_command(
        "explore",
        help="explore quantization error in a browser",
        description="Open a local page that quantizes a vector, or the layers of a model.",
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=_MODEL_HELP)
    add("--port", type=int, default=0, help="the port on 127.0.0.1 (default: any free port)")
    add("--no-browser", dest="browser", action="store_false", help="only print the URL")
    _add_source_options(parser)


def _add_text_options(add: Callable[..., object], flag: str, description: str) -> None:
    add(flag, action="append", type=Location, metavar="DATA", help=description)
    add("--column", action="append", metavar="NAME", help=_COLUMN_HELP)


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("source").add_argument
    add("--revision", help="a branch, tag or commit on the Hugging Face Hub")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _parse_override(text: str) -> tuple[str, str]:
    pattern, _, format_name = text.rpartition("=")
    if not pattern.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not GLOB=FORMAT, as in 'down_proj=q6_k'")
    return pattern.strip(), format_name
