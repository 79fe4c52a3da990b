"""Computes each directory's logits with transformers and compressed-tensors, without menobit.

stock_logits.py IDS.pt DIRECTORY...
"""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import disable_quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

ids = torch.load(sys.argv[1])
for directory in map(Path, sys.argv[2:]):
    with torch.no_grad():
        as_stored = AutoModelForCausalLM.from_pretrained(directory)
        prompt = AutoTokenizer.from_pretrained(directory)(
            "The river", return_tensors="pt"
        ).input_ids
        assert as_stored.generate(prompt, max_new_tokens=2).shape[1] > prompt.shape[1]
        model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        # Unpacked ahead of the first pass, since FP4 always decompresses to bfloat16.
        model.hf_quantizer.compressor.decompress_model(model)
        logits = {"full": torch.nn.Module.float(model)(ids).logits}
        model.apply(disable_quantization)
        logits["weights only"] = model(ids).logits
    torch.save(logits, directory.with_suffix(".pt"))
assert "menobit" not in sys.modules
