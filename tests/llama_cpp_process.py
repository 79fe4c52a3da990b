"""llama.cpp in a process of its own, since it aborts on a file that it cannot run."""

import json
import re
import subprocess
import sys

import numpy as np


class LlamaCppError(Exception):
    pass


def run_llama_cpp(path, text, ids):
    """Return llama.cpp's token ids for `text`, and its logits for `ids`."""
    request, output = json.dumps([str(path), text, ids]), path.with_suffix(".npz")
    process = subprocess.run(
        [sys.executable, __file__, output], input=request.encode(), capture_output=True
    )
    if process.returncode:
        lines = process.stderr.decode(errors="replace").splitlines()
        errors = [
            line for line in lines if re.search(r"[Ee]rror\b|failed to|ASSERT|\.(c|cpp|h):\d", line)
        ]
        raise LlamaCppError(f"exit status {process.returncode}: {(errors or lines[-1:])[:1]}")
    with np.load(output) as result:
        return result["ids"].tolist(), result["logits"]


def main():
    import llama_cpp

    path, text, ids = json.load(sys.stdin)
    options = {"n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0, "n_ctx": 256}
    model = llama_cpp.Llama(path, logits_all=True, **options)
    model.eval(ids)
    tokens = model.tokenize(text.encode(), add_bos=True, special=True)
    np.savez(sys.argv[1], ids=tokens, logits=model.scores[: len(ids)])


if __name__ == "__main__":
    main()
