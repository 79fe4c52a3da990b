"""Opens anyone's GGUF file as a candidate of `menobit compare`."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from gguf import Keys

from menobit.inspection.gguf import GgufFile
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import MismatchError, check_setting
from menobit.targets.gguf.converter.reading import open_converted_candidate
from menobit.targets.gguf.families import get_family, is_built_in
from menobit.targets.gguf.hyperparameters import get_hyperparameters
from menobit.targets.gguf.mapping import count_rows, map_parameters
from menobit.targets.gguf.reader import GgufReader
from menobit.targets.gguf.rope import RopeSettings
from menobit.targets.gguf.task_target import TaskGgufTarget
from menobit.targets.gguf.template import TemplateTarget
from menobit.targets.gguf.vocabulary import check_vocabulary
from menobit.targets.settings import LayoutOptions

# The values that llama.cpp assumes for missing keys.
_DEFAULT_ROPE = {Keys.Rope.FREQ_BASE: 10_000.0, Keys.Rope.SCALING_FACTOR: 1.0}


def open_candidate(
    file: GgufFile, source: PretrainedModelReader, options: LayoutOptions
) -> tuple[PretrainedModelReader, GgufReader]:
    """Return the structure of `source` that the file has, and a reader of its parameters."""
    if not source.task.is_generation:
        TaskGgufTarget(source, None, options.llama_cpp).check_candidate(file)
    elif options.template:
        return source, _match_template(source, options.template).open_candidate(file)
    source = source.with_untied_head() if "output.weight" in file.tensors else source
    if is_built_in(source):
        return source, _open_built_in(file, source)
    return source, open_converted_candidate(file, source, options.llama_cpp)


@lru_cache(maxsize=1)  # matching reads every weight, and serves all candidates
def _match_template(source: PretrainedModelReader, template: Path) -> TemplateTarget:
    return TemplateTarget(source, None, template)


def _open_built_in(file: GgufFile, source: PretrainedModelReader) -> GgufReader:
    """The file will run with the config of `source`, so its metadata must agree with that."""
    family = get_family(config := source.config)
    check_setting("architecture", file.architecture, family.prefix)
    rope = RopeSettings(config, family)
    settings = _DEFAULT_ROPE | get_hyperparameters(config, family, []) | rope.metadata
    for key, expected in settings.items():
        if key != Keys.LLM.CONTEXT_LENGTH and isinstance(expected, int | float | str):
            actual = file.get_setting(key) or _DEFAULT_ROPE.get(key, expected)
            check_setting(key.format(arch=family.prefix), actual, expected)
    for name, factors in rope.tensors.items():
        if name not in file.tensors:
            raise MismatchError(f"it lacks {name}, which the original's RoPE needs")
        info, path, offset = file.tensors[name]
        stored = np.fromfile(path, np.float32, len(factors), offset=offset)
        if info.nbytes != 4 * len(factors) or not np.allclose(stored, factors, rtol=1e-3):
            raise MismatchError(f"its {name} differs from the original's RoPE factors")
    check_vocabulary(file, source.tokenizer)
    mappings = map_parameters(source, family)
    if extra := file.tensors.keys() - count_rows(mappings).keys() - rope.tensors.keys():
        raise MismatchError(f"it has a tensor {min(extra)}, which the original lacks")
    return GgufReader(file, mappings)
