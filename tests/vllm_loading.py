"""Load a directory into vLLM's own model class, and report what was not loaded as it is stored."""

import multiprocessing
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm_without_kernels import initialize_vllm
lazy from vllm import config as vllm_config
lazy from vllm import distributed
lazy from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16 as weight_only,
)
lazy from vllm.model_executor.model_loader import utils as loader_utils
lazy from vllm.utils.torch_utils import set_default_torch_dtype

# vLLM has defaults for these attention parameters. Stored ones are still checked as keys.
_OPTIONAL_PARAMETERS = ("q_scale", "k_scale", "v_scale", "prob_scale", "q_zero_point",
                        "k_zero_point", "v_zero_point")  # fmt: skip
# By bits. Unrelated weights have 1.4.
_MAX_RELATIVE_ERROR = {2: 0.8, 3: 0.5, 4: 0.3, 5: 0.2, 6: 0.1, 7: 0.1, 8: 0.1}


@dataclass
class LoadReport:
    model_class: str = ""
    error: str = ""
    unloaded: list[str] = field(default_factory=list)  # parameters with an unwritten element
    dropped: list[str] = field(default_factory=list)  # keys that reach no parameter
    unquantized: list[str] = field(default_factory=list)  # keys of codes cast to float weights
    misplaced: list[str] = field(default_factory=list)  # weights that differ from the reference's
    scheme_classes: set[str] = field(default_factory=set)  # of linear layers and experts

    @property
    def problems(self):
        return {k: v for k, v in vars(self).items() if v and "_class" not in k}


class VllmLoader(ProcessPoolExecutor):
    """One worker process, since vLLM patches torch and transformers."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), initialize_vllm)

    def check_directory(self, directory, reference=None, shard=(0, 1)):
        """`reference` is the same model unquantized, to compare the dequantized weights with.

        `shard` is the tensor-parallel rank to load, and the number of ranks.
        """
        return self.submit(_check_directory, directory, reference, shard).result()


class _DataflowTracker(TorchDispatchMode):
    """Records, for each storage, the checkpoint keys that its contents were computed from."""

    def __init__(self, tensors):
        super().__init__()
        # A storage hashes by identity, and the dictionary keeps it alive.
        self.keys = defaultdict(set, {t.untyped_storage(): {k} for k, t in tensors.items()})

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        inputs, outputs = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}
            for tree in ((arguments, keywords), result)
        )
        for output in outputs:
            self.keys[output].update(*(self.keys[other] for other in inputs - {output}))
        return result


def _check_directory(directory, reference, shard):
    report = LoadReport()
    try:
        with _create_model(directory, *shard) as model:
            report.model_class = type(model).__name__
            for module in model.modules():
                scheme = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
                if (name := type(scheme).__name__).startswith("CompressedTensors"):
                    report.scheme_classes.add(name.removeprefix("CompressedTensors"))
            _check_loading(model, _read_tensors(directory), report)
        if reference:
            report.misplaced = _find_misplaced(model, _load_reference(reference, shard))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if "/vllm/vllm/" in f.filename), frames[-1])
        location = f"{Path(frame.filename).name}:{frame.lineno}"
        report.error = " ".join(f"{location}: {type(error).__name__}: {error}".split())
    return report


@contextmanager
def _create_model(directory, rank, rank_count):
    model_config = vllm_config.ModelConfig(
        str(directory), enforce_eager=True, max_model_len=32, skip_tokenizer_init=True
    )
    config = vllm_config.VllmConfig(
        model_config=model_config,
        device_config=vllm_config.DeviceConfig("cpu"),
        cache_config=vllm_config.CacheConfig(block_size=16),
        compilation_config=vllm_config.CompilationConfig(mode=0),
    )
    with (
        set_default_torch_dtype(model_config.dtype),
        vllm_config.set_current_vllm_config(config),
        torch.no_grad(),
        patch.multiple(distributed.get_tp_group(), rank_in_group=rank, world_size=rank_count),
    ):
        yield loader_utils.initialize_model(config)


def _read_tensors(directory):
    """In the order of vLLM's reader, and each with a storage of its own."""
    files = map(load_file, directory.glob("*.safetensors"))
    return {key: file[key].clone() for file in files for key in sorted(file)}


@lru_cache(maxsize=1)
def _load_reference(directory, shard):
    with _create_model(directory, *shard) as model:
        model.load_weights(iter(_read_tensors(directory).items()))
    return dict(model.named_parameters())


def _check_loading(model, tensors, report):
    """An element that was loaded is the same whatever the parameter held before."""

    def load_over(fill_value):
        for parameter in model.parameters():
            parameter.untyped_storage().fill_(fill_value)
        model.load_weights(iter(tensors.items()))
        return {n: p.flatten().view(torch.uint8).clone() for n, p in model.named_parameters()}

    first = load_over(1)
    with _DataflowTracker(tensors) as tracker:
        second = load_over(0)
    report.unloaded = [
        name
        for name, values in first.items()
        if not name.endswith(_OPTIONAL_PARAMETERS) and not values.equal(second[name])
    ]
    destinations = defaultdict(list)
    for tensor in (*model.parameters(), *model.buffers()):
        for key in tracker.keys[tensor.untyped_storage()]:
            destinations[key].append(tensor)
    report.dropped = sorted(tensors.keys() - destinations.keys())
    report.unquantized = [
        key
        for key, loaded in sorted(destinations.items())
        if key.endswith(("weight", "weight_packed")) and not _is_float_weight(tensors[key])
        if any(map(_is_float_weight, loaded))
    ]


def _is_float_weight(tensor):
    return tensor.is_floating_point() and tensor.itemsize > 1


def _find_misplaced(model, reference):
    """Loaders fuse and reorder rows, and must do the same to codes, scales and zero points."""
    parameters, misplaced = dict(model.named_parameters()), []
    for name, expected in reference.items():
        codes = parameters.get(f"{name}_packed", parameters.get(name))
        if f"{name}_scale" not in parameters or codes.dtype == torch.uint8:  # floats and FP4
            continue
        bits = 8 * codes.nbytes // expected.numel()
        if codes.dtype == torch.int32:
            codes = _unpack(codes, bits)
        values, scales = codes.float(), parameters[f"{name}_scale"].float()
        group_size = expected.shape[-1] // scales.shape[-1]
        if (zero_points := parameters.get(f"{name}_zero_point")) is not None:
            values -= _unpack(zero_points.mT, bits).mT.repeat_interleave(group_size, -1)
        values *= scales.repeat_interleave(group_size, -1)
        if not (values - expected).norm() < _MAX_RELATIVE_ERROR[bits] * expected.norm():
            misplaced.append(name)
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(getattr(layer, "scheme", None), weight_only.CompressedTensorsWNA16):
            assert _dequantize_in_vllm(layer).equal(values.to(layer.weight_scale.dtype)), name
    return misplaced


def _dequantize_in_vllm(layer):
    """Without a kernel, as in its batch-invariant mode, vLLM unpacks the weights itself."""
    identity = torch.eye(layer.input_size_per_partition)
    layer.scheme.kernel = None
    with patch.object(weight_only, "matmul_batch_invariant", torch.matmul):
        return layer.scheme.apply_weights(layer, identity, None).T.to(layer.weight_scale.dtype)


def _unpack(words, bits):
    """Each row is one bit stream, least significant bit first, so a code may span two words."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1) - 2 ** (bits - 1)
