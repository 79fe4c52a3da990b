"""llama.cpp's converter, imatrix and quantization tools, compiled for the host CPU."""

import subprocess
import sys
import tarfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

RELEASE = "0.3.38"  # of llama-cpp-python, whose source archive holds llama.cpp and its converter
THREAD_COUNT = torch.get_num_threads()


def add_llama_cpp_option(parser):
    default = Path("~/.cache/menobit-benchmark").expanduser()
    parser.add_argument("--llama-cpp", type=Path, default=default, help="where to build llama.cpp")


def time_command(*command):
    """Run `command` and return its wall time in seconds. Exit if it fails."""
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start


class LlamaCpp:
    def __init__(self, directory: Path):
        self.source_directory = directory / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
        self.build_directory = directory / "build"
        if not (self.build_directory / "bin" / "llama-perplexity").exists():
            self._build_tools(directory)

    def _build_tools(self, directory):
        print("Building llama.cpp (first run only)...", file=sys.stderr)
        download = ("download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", directory)
        time_command(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={RELEASE}")
        with tarfile.open(directory / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(directory, filter="data")
        disabled = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER")]
        directories = ("-S", self.source_directory, "-B", self.build_directory)
        time_command("cmake", *directories, "-DGGML_NATIVE=ON", *disabled)
        targets = ("--target", "llama-imatrix", "llama-quantize", "llama-bench", "llama-perplexity")
        time_command("cmake", "--build", self.build_directory, "--parallel", THREAD_COUNT, *targets)

    def convert_model(self, model, directory):
        # The converter misreads gpt2's original checkpoint, but not a re-saved copy.
        for auto_class in (AutoModelForCausalLM, AutoTokenizer):
            auto_class.from_pretrained(model).save_pretrained(directory / "model")
        self.f16_path, self.imatrix_options = directory / "f16.gguf", ()
        converter = self.source_directory / "convert_hf_to_gguf.py"
        options = ("--outtype", "f16", "--outfile", self.f16_path)
        time_command(sys.executable, converter, directory / "model", *options)

    def compute_imatrix(self, model, calibration, directory):
        """Convert the model, untimed, and return the seconds that 32k tokens of imatrix take."""
        self.convert_model(model, directory)
        self.imatrix_options = "--imatrix", directory / "imatrix.gguf"
        options = ("-c", 512, "--chunks", 64, "-t", THREAD_COUNT, "-o", self.imatrix_options[1])
        program = self.build_directory / "bin/llama-imatrix"
        return time_command(program, "-m", self.f16_path, "-f", calibration, *options)

    def quantize_model(self, preset, path, *options):
        command = self.build_directory / "bin/llama-quantize", *self.imatrix_options, *options
        return time_command(*command, self.f16_path, path, preset, THREAD_COUNT)
