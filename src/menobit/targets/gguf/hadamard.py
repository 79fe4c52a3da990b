"""The `prism.hadamard` metadata, by which llama.cpp rotates each matrix's inputs at run time."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch

from menobit.errors import MenobitError
from menobit.formats import InputTransform
from menobit.inspection.gguf import GgufFile
from menobit.targets.gguf.header import Metadata

_PREFIX, _EMBEDDING = "prism.hadamard.", "token_embd.weight"
_CONSTANTS = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}


def get_hadamard_metadata(transforms: Mapping[str, InputTransform]) -> Metadata:
    """`transforms` has every matrix, by GGUF name. Matrices of equal width share their signs."""
    signs = {len(t.signs): t.signs for t in transforms.values() if t.signs is not None}
    is_tied = "output.weight" not in transforms
    entries: Metadata = {
        "version": 2 if is_tied else 1,
        "tied_output": is_tied,
        **_CONSTANTS,
        "block_size": transforms[_EMBEDDING].block_size,
        "sign_mode": "explicit",
        "sign_widths": np.array([*signs], np.int32),
        "sign_values": torch.cat([*signs.values()]).int().numpy(),
        "weight_names": [name for name in transforms if name != _EMBEDDING],
        "inverse_weight_names": [_EMBEDDING],
    }
    return {_PREFIX + key: value for key, value in entries.items()}


def read_input_transforms(file: GgufFile) -> dict[str, InputTransform]:
    """Return the transform of each rotated tensor, by GGUF name, in a file from any tool."""
    stored = {k.removeprefix(_PREFIX): v for k, v in file.metadata.items() if k.startswith(_PREFIX)}
    if "version" not in stored:
        return {}
    with suppress(LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        block, names = stored["block_size"], [*stored["weight_names"]]
        names = [name.decode() for name in (*names, *stored.get("inverse_weight_names", ()))]
        widths = {name: file.tensors[name].info.shape[-1] for name in names}
        if stored["sign_mode"] == "identity":
            signs = {width: torch.ones(width) for width in widths.values()}
        else:
            parts = torch.tensor(stored["sign_values"]).split([*map(int, stored["sign_widths"])])
            signs = {len(part): part for part in parts}
        is_known = stored["version"] in (1, 2) and stored["sign_mode"] in ("identity", "explicit")
        is_known &= all(stored[key] == value for key, value in _CONSTANTS.items())
        is_valid = block > 0 and block.bit_count() == 1 and not any(w % block for w in signs)
        if is_known and is_valid and all(part.abs().eq(1).all() for part in signs.values()):
            return {name: InputTransform(None, signs[w], block) for name, w in widths.items()}
    raise MenobitError(f"The Hadamard settings of {file.path} are corrupt or of a newer version.")
