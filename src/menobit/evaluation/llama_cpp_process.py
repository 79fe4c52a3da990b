"""Running a GGUF file in llama.cpp, in a subprocess, since it aborts on a file that it rejects."""

import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

import torch
from torch import Tensor

from menobit.data.batching import TokenIds
from menobit.errors import MenobitError
from menobit.evaluation.kl_evaluator import RuntimeForward

_WORKER_PATH = Path(__file__).with_name("llama_cpp_worker.py")
_ERROR_PATTERN = re.compile(r"[Ee]rror\b|ASSERT|\.(c|cpp|h):\d")


def check_llama_cpp_installed() -> None:
    if not find_spec("llama_cpp"):
        raise MenobitError(
            "--runtime llama.cpp needs the package llama-cpp-python. Install it with pip."
        )


@contextmanager
def open_llama_cpp(
    path: Path, context_length: int, vocabulary_size: int
) -> Iterator[RuntimeForward]:
    """Run `path` on the CPU with llama.cpp's defaults, which include a float16 KV cache."""
    arguments = map(str, (_WORKER_PATH, path, context_length, torch.get_num_threads()))
    with ExitStack() as stack:
        log = stack.enter_context(TemporaryFile())
        process = Popen([sys.executable, "-P", *arguments], stdin=PIPE, stdout=PIPE, stderr=log)
        stack.enter_context(suppress(BrokenPipeError))  # from closing the input of a dead process
        stack.enter_context(process)
        stack.callback(process.kill)

        def compute_logits(ids: TokenIds, start: int) -> Tensor:
            assert process.stdin and process.stdout
            try:
                pickle.dump((ids, start), process.stdin)
                process.stdin.flush()
                logits = torch.from_numpy(pickle.load(process.stdout))
            except BrokenPipeError, EOFError, pickle.UnpicklingError:
                reason = f"exit status {process.wait()}"
                log.seek(0)
                lines = log.read().decode(errors="replace").splitlines()
                reason = next(filter(_ERROR_PATTERN.search, lines), reason)
                raise MenobitError(f"llama.cpp cannot run {path}: {reason}") from None
            if (size := logits.shape[1]) != vocabulary_size:
                raise MenobitError(
                    f"llama.cpp gives {path} {size:,} logits, and the original has "
                    f"{vocabulary_size:,}."
                )
            return logits

        yield compute_logits
