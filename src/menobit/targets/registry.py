"""Selecting the target class for a runtime's name and an output path."""

import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from menobit.errors import MenobitError
from menobit.runtimes import RUNTIMES
from menobit.targets.base import Target

# A directory with such a suffix would look like a file in a format that menobit does not write.
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(onnx|ort|safetensors|pt|pth|pt2|pte|ptl|torchscript|ckpt|bin|pkl|pickle|npz|npy"
    r"|mlpackage|mlmodel|mlmodelc|tflite|litertlm|task|pb|h5|hdf5|keras|msgpack|engine|trt|plan"
    r"|xml|nemo|ggml|ggjt|llamafile|zip|tar|gz|tgz|xz|zst)",
    re.IGNORECASE,
)


def iterate_target_classes() -> Iterator[type[Target]]:
    return (resolve_name(runtime.target) for runtime in RUNTIMES.values())


def get_target_class(runtime: str | None, output: Path) -> type[Target]:
    """Return the class for `runtime`, or the default for `output`, and check the suffix."""
    suffix = output.suffix.lower()
    name = str(runtime or ("llama.cpp" if suffix == ".gguf" else "torch")).strip().lower()
    target: type[Target] | None = resolve_name(RUNTIMES[name].target) if name in RUNTIMES else None
    if target and target.file_suffix and target.file_suffix == suffix:
        return target
    # The destination reports an existing file, which must not be replaced.
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix) and not output.is_file():
        raise MenobitError(
            f"menobit does not write {output.suffix} files: {output}. The output is a .gguf file, "
            f"or a directory of safetensors, such as {output.with_suffix('')}."
        )
    if not target:
        raise MenobitError(f"There is no runtime {runtime!r}. Choose from: {', '.join(RUNTIMES)}.")
    if expected := target.file_suffix:
        raise MenobitError(f"The output must be a file whose name ends in {expected}: {output}")
    if suffix == ".gguf":
        raise MenobitError(f"A model for {name} is a directory, and not a GGUF file: {output}")
    return target
