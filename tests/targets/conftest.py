import itertools

import pytest

from menobit.formats import FORMATS, QuantizedMatrix
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget


@pytest.fixture
def convert(tmp_path):
    """Return a function that writes a model directory as an F32 GGUF file and returns its path."""
    counter = itertools.count()

    def convert(directory):
        source = PretrainedModelReader(directory)
        target = GgufTarget(source)
        path = tmp_path / f"{next(counter)}.gguf"
        with target.open_writer(path, dict.fromkeys(target.matrices, FORMATS["f32"])) as writer:
            for name in source.shapes:
                value = source.read_tensor(name)
                is_matrix = name in target.matrices
                writer.write(name, QuantizedMatrix(FORMATS["f32"], value) if is_matrix else value)
        return path

    return convert
