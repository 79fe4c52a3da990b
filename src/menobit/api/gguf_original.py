"""A 16-bit GGUF file as the original of `menobit compare`.

transformers derives the config and the tokenizer. The weights are read one at a time, as a
candidate's are, which also checks the file's metadata against that config.
"""

import shutil
import tempfile
import weakref
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from gguf import GGML_QUANT_SIZES
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from menobit.errors import MenobitError
from menobit.inspection.gguf import GgufFile
from menobit.models.loading.files import WEIGHTS_FILE
from menobit.models.loading.lazy_tensors import ALL_ROWS, RowIndex
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import MismatchError
from menobit.targets.gguf.candidate import open_candidate
from menobit.targets.settings import LayoutOptions

_ADVICE = "Give the model's directory or hub name as the original."


class _GgufOriginal(PretrainedModelReader):
    def __init__(self, file: GgufFile, options: LayoutOptions) -> None:
        directory = Path(tempfile.mkdtemp(prefix="menobit-"))
        weakref.finalize(self, shutil.rmtree, directory)
        # transformers would also read any config or tokenizer that lies beside the file.
        (link := directory / "source" / "model.gguf").parent.mkdir()
        link.symlink_to(file.path.resolve())
        try:
            for auto_class in (AutoConfig, AutoTokenizer):
                keywords = {"gguf_file": link.name, "trust_remote_code": False}
                auto_class.from_pretrained(link.parent, **keywords).save_pretrained(directory)
        except Exception as error:  # An unknown architecture can raise almost anything there.
            raise MenobitError(f"transformers cannot load {file.path}: {error!s:.300}") from error
        save_file({}, directory / WEIGHTS_FILE)
        super().__init__(directory)
        self.name = str(file.path)
        self._read = read = open_candidate(file, self, options)[1].read
        self._read_embedding = cache(partial(read, self.embedding))  # it is read for each batch

    def fetch_weights(self) -> NoReturn:
        raise MenobitError(f"Not every parameter can be recovered from {self.name}. {_ADVICE}")

    def read_tensor(self, name: str, rows: RowIndex = ALL_ROWS) -> Tensor:
        if name not in self.shapes:  # a candidate stores the tied head separately
            name = self.embedding
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        if name == self.embedding:
            return self._read_embedding()[rows].clone()
        return self._read(name)[rows]


def read_gguf_original(path: Path, options: LayoutOptions) -> PretrainedModelReader:
    advice = "The original comes first: a directory, a hub name or a 16-bit GGUF file."
    if path.suffix.lower() != ".gguf":
        raise MenobitError(f"{path} is not a GGUF file. {advice}")
    file = GgufFile(path)
    for name, (info, _, _) in file.tensors.items():
        if GGML_QUANT_SIZES[info.type][0] > 1:
            raise MenobitError(f"{path} is quantized: {name} is {info.type.name}. {advice}")
    try:
        return _GgufOriginal(file, options)
    except MismatchError as error:
        raise MenobitError(
            f"transformers would load {path} incorrectly: {error}. {_ADVICE}"
        ) from None
