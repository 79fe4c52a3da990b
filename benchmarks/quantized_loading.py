"""Measure the CPU time and resident memory of quantizing in `from_pretrained`. Linux only.

Usage: python benchmarks/quantized_loading.py MODEL {menobit,bitsandbytes,quantize}
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

import menobit


def read_memory(field):
    """Return a field of /proc/self/status in megabytes."""
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[1]) * 1024 / 1e6


def load_model(name, tool):
    if tool == "quantize":
        return menobit.quantize(AutoModelForCausalLM.from_pretrained(name), "int4")
    config = menobit.MenobitConfig("int4")
    if tool == "bitsandbytes":
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tool", choices=["menobit", "bitsandbytes", "quantize"])
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:  # a tiny model imports and compiles everything first
        sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
        config = LlamaConfig(**sizes, num_hidden_layers=1)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        load_model(directory, arguments.tool)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline, start = read_memory("VmRSS"), time.process_time()
    model = load_model(arguments.model, arguments.tool)
    print(
        f"{time.process_time() - start:.1f} CPU seconds. Above the baseline of {baseline:.0f} MB: "
        f"peak {read_memory('VmHWM') - baseline:.0f} MB, "
        f"final {read_memory('VmRSS') - baseline:.0f} MB. "
        f"The model takes {model.get_memory_footprint() / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    main()
