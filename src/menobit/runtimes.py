"""The registry of runtimes, by the names that `--for` takes.

An entry holds import paths, which are resolved on first use: a target imports torch and its
runtime's libraries, while `--help` and `inspect` must not.
"""

from typing import NamedTuple


class Runtime(NamedTuple):
    target: str  # a subclass of `targets.base.Target`
    # An `inspection.tensors.TensorLister`, if transformers does not define the directory's layout.
    tensor_lister: str = ""


RUNTIMES = {
    "llama.cpp": Runtime("menobit.targets.gguf:GgufTarget"),
    "llama.cpp-hadamard": Runtime("menobit.targets.gguf.hadamard_target:HadamardTarget"),
    "mlx": Runtime(
        "menobit.targets.mlx.target:MlxTarget", "menobit.targets.mlx.headers:list_tensors"
    ),
    "torch": Runtime("menobit.targets.pytorch.target:TorchTarget"),
    "vllm": Runtime("menobit.targets.vllm.target:VllmTarget"),
}
