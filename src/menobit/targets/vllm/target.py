"""A model as a compressed-tensors directory, limited to what vLLM loads and has kernels for."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from menobit.algorithms.activations import ActivationQuantizer
from menobit.errors import MenobitError
from menobit.formats import ALL, Codebook, Format, QuantizedMatrix, parse_format
from menobit.formats.format import Shape
from menobit.models.loading.meta_model import get_mtp_pattern
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import NOTICE
from menobit.patterns import list_matching_names
from menobit.sizes import format_bytes
from menobit.targets.base import Output, Writer
from menobit.targets.format_lists import abbreviate_widths
from menobit.targets.model_directory import (
    DirectoryTarget,
    DirectoryWriter,
    expand_fp8_name,
    select_float_dtype,
)
from menobit.targets.safetensors_writer import Specs, create_spec, get_default_metadata
from menobit.targets.settings import Settings
from menobit.targets.vllm import architectures, kernels, packing, transformers_support
from menobit.targets.vllm.config import create_quantization_config, restore_legacy_settings
from menobit.targets.vllm.keys import get_saved_keys
from menobit.targets.vllm.reloading import CompressedTensorsLoader
from menobit.targets.vllm.schemes import FLOAT_FORMATS, Scheme, create_schemes
from menobit.targets.vllm.tensor_parallel import TensorParallelLayout, get_experts_module

type _NamedTensors = Iterable[tuple[str, Tensor]]

_KV_FORMAT = parse_format("fp8-e4m3")
# The plan suggests this embedding if it saves at least so many bits for each weight of the model.
_SUGGESTED_EMBEDDING_FORMAT, _MIN_SAVED_BITS = "int4-g64", 0.25
_CUTLASS_TILE_SIZE = 128  # of W4A8 with FP8 inputs. The rows of experts take twice that.


class VllmTarget(DirectoryTarget):
    runtime, runtime_label, quant_method = "vllm", "vLLM", "compressed-tensors"
    loader_class = CompressedTensorsLoader
    accepted_settings = ("activations", "kv_cache", "tensor_parallel", "kernels")

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        super().__init__(source, settings)
        activations, kv_cache = (
            name.replace("fp8-e4m3", "fp8").removesuffix("-dynamic")
            for name in (self.settings.activations, self.settings.kv_cache)
        )
        if kv_cache not in ("", "fp8"):
            raise MenobitError(f"vLLM supports only --kv-cache fp8, not {kv_cache!r}.")
        kernel_set = kernels.parse_kernels(self.settings.kernels)
        self.settings = replace(
            self.settings, activations=activations, kv_cache=kv_cache, kernels=kernel_set
        )
        self._check_smoothing()
        self.matrices = {n: s for n, s in self.matrices.items() if len(source.shapes[n]) == 2}
        # vLLM runs float32 models in 16 bits too: in float16 if they pool, for its precision.
        is_float32 = source.config.dtype in (None, torch.float32)
        self.dtype = select_float_dtype(source.config, is_float32 and not source.task.is_generation)
        has_experts = any(map(get_experts_module, source.shapes))
        self._schemes = create_schemes(activations, self.dtype, has_experts)
        self._float_format = self._schemes[FLOAT_FORMATS[self.dtype]].weights
        self._table_format = self._float_format  # of the embedding and head, under --format
        first_scheme = next(iter(self._schemes.values()))
        if activations and not kernels.is_allowed(first_scheme, kernel_set):
            raise MenobitError(f"--kernels {kernel_set} excludes --activations {activations}.")
        self.activations = first_scheme.inputs
        self._allowed = [s for s in self._schemes.values() if kernels.is_allowed(s, kernel_set)]
        offered = (s.weights for s in self._allowed if kernels.is_offered(s, kernel_set))
        self._offered = sorted(offered, key=lambda format: format.bits_per_weight)
        self._layout = TensorParallelLayout(source, self.matrices, self.settings.tensor_parallel)
        self.fused_groups, self.keys = self._layout.fused_groups, get_saved_keys(source)
        self.allocates_one_format = transformers_support.needs_dequantizing(source)
        if reason := self._get_model_incompatibility():
            raise self._create_error(reason)
        if architectures.uses_fallback(source):
            self.notes.append(
                f"vLLM {architectures.VLLM_VERSION} has no model class for this architecture, so "
                "the output runs on its Transformers backend. That may be slower, or lack features."
            )
        self._kv_scales = self._find_kv_scales() if kv_cache else {}
        specs = self._create_float_specs()
        specs |= dict.fromkeys(self._kv_scales, create_spec(self.dtype, 1))
        specs |= self._rename_passthrough(self._add_passthrough(self.dtype).items())
        mtp_tensors = source.get_mtp_tensors()
        self.mtp_keys = frozenset(mtp_tensors.keys() - self.keys.values())
        if self.mtp_keys:  # they share the head, but scale folding would miss their own norm
            self.frozen |= {name for name in source.shapes if not source.get_block(name)}
        for key in sorted(self.mtp_keys):
            shape, dtype = mtp_tensors[key].shape, mtp_tensors[key].dtype
            dtype = self.dtype if shape[1:] and dtype.is_floating_point else dtype
            specs[key] = create_spec(dtype, *shape)
            self.parameter_count += math.prod(shape)
        self._set_fixed_specs(specs, get_default_metadata())

    def parse_format(self, name: str) -> Format:
        def get_default_granularity(codebook: Codebook) -> str:
            if codebook.bits < 8:
                return "g128" if self.settings.activations == "fp8" else "g64"
            return "g128" if codebook.is_uniform and not self.activations else "row"

        kernel_set, excluded = self.settings.kernels, False
        with suppress(MenobitError):  # its message would suggest formats that vLLM lacks
            parsed = parse_format(expand_fp8_name(name), get_default_granularity)
            if parsed.codebook is None and parsed.dtype.itemsize == 2:
                return self._float_format  # vLLM casts float16 and bfloat16 to the model's dtype
            for key, scheme in self._schemes.items():
                if replace(parsed, name=key) in (scheme.weights, parse_format(key)):
                    if scheme in self._allowed:
                        return scheme.weights
                    excluded = True
        if excluded:
            raise MenobitError(f"--kernels {kernel_set} excludes {name!r}. Use --kernels all.")
        condition = f" for --activations {self.settings.activations}" if self.activations else ""
        choices = ", ".join(abbreviate_widths(scheme.weights.name for scheme in self._allowed))
        raise MenobitError(f"vLLM has no format {name!r}{condition}. Choose from: {choices}.")

    def adapt_to_overrides(self, overrides: Sequence[tuple[str, str]]) -> VllmTarget:
        """Untie the head to pack the embedding, unless only a wider pattern asks for that."""
        if not self._is_tied:
            return self
        source, requested = self.source, self._float_format
        for pattern, name in overrides:
            if source.embedding in (names := list_matching_names(pattern, self.matrices)):
                requested = self._float_format if names[1:] else self.parse_format(name)
        if self._get_embedding_incompatibility(self._schemes[requested.name]):
            return self
        untied = VllmTarget(source.with_untied_head(), self.settings)
        untied._table_format = requested
        untied.notes.append("vLLM cannot tie packed weights, so the head is stored separately.")
        return untied

    def suggest_savings(self) -> list[str]:
        name, scheme = self.source.embedding, self._schemes.get(_SUGGESTED_EMBEDDING_FORMAT)
        if not scheme or self._get_embedding_incompatibility(scheme):
            return []
        packed_bytes = (2 if self._is_tied else 1) * self.get_tensor_bytes(name, scheme.weights)
        saved_bytes = self.get_tensor_bytes(name, self._float_format) - packed_bytes
        if 8 * saved_bytes < _MIN_SAVED_BITS * self.parameter_count:
            return []
        return [
            f"--set {name.split('.')[-2]}={_SUGGESTED_EMBEDDING_FORMAT} would free up to "
            f"{format_bytes(saved_bytes)} for the other matrices. vLLM loads such an output on a "
            "GPU, but transformers does not."
        ]

    def get_embedding_format(self, block_format: Format) -> Format:
        return self._table_format

    def list_formats(self, name: str) -> list[Format]:
        if name == self.source.embedding:  # transformers would not load a packed one
            return [self._float_format]
        formats = self._offered
        if get_experts_module(name):  # only the newest MoE kernels support zero points
            formats = [format for format in formats if not format.offset]
        return [format for format in formats if not self.get_incompatibility(name, format)]

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        if format.codebook is None:
            return None
        scheme = self._schemes[format.name]
        if name == self.source.embedding:
            if cause := self._get_embedding_incompatibility(scheme):
                return cause
            if self._is_tied:
                return "it is tied to the head, and only a --set for it alone unties them"
        if architectures.reads_only_floats(self.source, name):
            return f"vLLM reads the {name.split('.')[-2]} of {self.family} only as floats"
        if self.family == "bloom" and "query_key_value" in name and not _is_stored_by_row(scheme):
            return "vLLM reorders this layer's tensors by row, which fails for this format's scales"
        is_head = name == self.source.head
        if is_head and (self.activations or format.offset or not scheme.is_integer):
            return "vLLM's head supports only symmetric integers, with unquantized activations"
        if get_experts_module(name) and format.has_tensor_scale:
            return f"transformers would misread experts in {format.name}"
        if get_experts_module(name) and not scheme.supports_experts:
            return f"vLLM has no kernel for experts in {format.name}"
        if kernels.needs_hopper(scheme) and self.dtype != torch.bfloat16:
            return "vLLM's W4A8 kernel for FP8 activations runs only bfloat16 models"
        return self._layout.get_incompatibility(name, scheme, self._get_tile_shape(name, scheme))

    def get_input_quantization(self, name: str, format: Format) -> ActivationQuantizer | None:
        return self._schemes[format.name].inputs

    def get_warnings(self, formats: Mapping[str, Format]) -> list[str]:
        schemes = {name: self._schemes[format.name] for name, format in formats.items()}
        used = {name: scheme for name, scheme in schemes.items() if scheme.weights.codebook}
        warnings = []
        if any(
            s.inputs and s.is_packed_integer and s.weights.group_size != ALL for s in used.values()
        ):
            precision = "FP8" if self.settings.activations == "fp8" else "11-bit integers"
            warnings.append(
                f"With quantized activations, vLLM's kernel rounds the scales of integer groups to "
                f"{precision}. The reported KL omits that."
            )
        if any(not s.inputs and s.weights.name == "mxfp4" for s in used.values()):
            warnings.append(
                "On Blackwell, vLLM quantizes activations to mxfp4 too. The loss includes that "
                "only with --activations mxfp4."
            )
        on_marlin = (n for n, s in used.items() if not (s.inputs or kernels.needs_humming(s)))
        padded = (n for n in on_marlin if n != self.source.embedding and self._layout.is_padded(n))
        if kinds := ", ".join(dict.fromkeys(name.split(".")[-2] for name in padded)):
            warnings.append(f"vLLM's Marlin kernel pads these, which costs some speed: {kinds}.")
        if warning := transformers_support.get_warning(self.source, schemes):
            warnings.append(warning)
        return warnings

    def list_requirements(self, formats: Iterable[tuple[str, Format]]) -> list[str]:
        packed = [(name == self.source.embedding, f) for name, f in formats if f.codebook]
        schemes = self._list_schemes(format for is_embedding, format in packed if not is_embedding)
        return kernels.list_requirements(schemes, any(is_embedding for is_embedding, _ in packed))

    def create_specs(self, name: str, format: Format) -> Specs:
        specs = packing.create_specs(self._schemes[format.name], self.matrices[name])
        return self._prefix_keys(name, specs)

    def pack_matrix(
        self, name: str, format: Format, matrix: QuantizedMatrix, input_range: Tensor | None
    ) -> dict[str, Tensor]:
        tensors = packing.pack_matrix(self._schemes[format.name], matrix, input_range)
        return self._prefix_keys(name, tensors)

    @contextmanager
    def open_writer(self, path: Path, formats: Mapping[str, Format]) -> Iterator[Writer]:
        self.check_inputs_unchanged()
        source, dtype = self.source, self.dtype
        schemes = {n: self._schemes[formats[n].name] for n in self.matrices if formats[n].codebook}
        config = create_quantization_config(source, self.keys, schemes, bool(self._kv_scales))
        if config and self.mtp_keys:
            config["ignore"].append(f"re:{get_mtp_pattern(source.config)}.*")
        self._write_metadata(path, config, architectures.get_architecture(source))
        restore_legacy_settings(source.base_directory, path)
        with self._open_shards(path, formats, get_default_metadata) as write_tensor:
            for key, values in self._rename_passthrough(self.passthrough.read_tensors()):
                write_tensor(key, values)
            for key, stored in source.get_mtp_tensors().items():
                if key in self.mtp_keys:
                    write_tensor(key, stored.read_rows().to(self._fixed_specs[key].dtype))
            yield (writer := DirectoryWriter(self, formats, write_tensor))
            for key, range_name in self._kv_scales.items():
                scale = packing.compute_static_scale(writer.ranges[range_name], _KV_FORMAT, dtype)
                write_tensor(key, scale)

    def get_usage(self, output: Output) -> str:
        gpu_count = self.settings.tensor_parallel
        flags = [f"--tensor-parallel-size {gpu_count}"] * (gpu_count > 1)
        flags += ["--model-impl transformers"] * architectures.uses_fallback(self.source)
        flags += ["--kv-cache-dtype fp8"] * bool(self.settings.kv_cache)
        flags += [kernels.HUMMING_FLAG] * kernels.needs_humming_flag(
            self._list_schemes(output.formats)
        )
        return " ".join(["vllm serve", output.quote_path(), *flags])

    @property
    def _is_tied(self) -> bool:
        return len(self.source.list_tied_names(self.source.embedding)) > 1

    def _list_schemes(self, formats: Iterable[Format]) -> list[Scheme]:
        return [self._schemes[name] for name in {format.name for format in formats}]

    def _get_embedding_incompatibility(self, scheme: Scheme) -> str | None:
        """Return why the embedding cannot be packed in `scheme`, even with the head untied."""
        # Multi-token prediction loads the embedding again, into a layer of floats.
        if self.mtp_keys or not architectures.reads_packed_embedding(self.source):
            return "vLLM reads the embedding of this model only as floats"
        if self.settings.kernels != kernels.ALL_KERNELS:
            return f"--kernels {self.settings.kernels} excludes a packed embedding"
        if not kernels.supports_embedding(scheme):
            return (
                "vLLM's embedding supports only symmetric integers of 2, 4 or 8 bits, with "
                "unquantized activations"
            )
        if self._is_tied and not architectures.reads_packed_head(self.source):
            return "vLLM reads the tied embedding and head of this model only as floats"
        if self._is_tied and scheme.bits == 8:
            return "vLLM cannot tie packed weights, and two copies in 8 bits would save nothing"
        name = self.source.embedding
        return self._layout.get_incompatibility(name, scheme, self._get_tile_shape(name, scheme))

    def _get_tile_shape(self, name: str, scheme: Scheme) -> Shape:
        """Return the multiples of rows and columns for a kernel that does not pad."""
        if kernels.needs_hopper(scheme):
            return _CUTLASS_TILE_SIZE, _CUTLASS_TILE_SIZE * (2 if get_experts_module(name) else 1)
        is_cpu_matrix = self.settings.kernels == kernels.PORTABLE and scheme.is_packed_integer
        return (kernels.CPU_TILE_SIZE, kernels.CPU_TILE_SIZE) if is_cpu_matrix else (1, 1)

    def _check_smoothing(self) -> None:
        """vLLM cannot apply smoothing scales at run time, so they can only be folded."""
        if self.settings.reparameterize:
            return
        if self.settings.activations == "int8-static":
            raise MenobitError(
                "--activations int8-static needs smoothing scales, which vLLM cannot apply at run "
                "time. Add --reparameterize to fold them into the weights, or use --activations "
                f"fp8-static, fp8 or int8 for a drop-in. With --reparameterize: {NOTICE}"
            )
        if self.settings.activations == "int8":
            self.notes.append(
                "vLLM cannot apply smoothing scales at run time, so int8 activations are not "
                "smoothed. Add --reparameterize for a lower KL, if the output need not be a "
                "drop-in for the original."
            )

    def _prefix_keys(self, name: str, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.keys[name].removesuffix("weight") + part: parts[part] for part in parts}

    def _rename_passthrough(self, tensors: _NamedTensors) -> _NamedTensors:
        """Yield the tensors as they are stored. Those that transformers reshapes come last."""
        reshaped = {}
        for name, values in tensors:
            if name in self.keys:
                yield self.keys[name], values
            else:
                reshaped[name] = values
        if reshaped and (multimodal := self.source.multimodal):
            yield from revert_weight_conversion(multimodal.build_model(), reshaped).items()

    def _get_model_incompatibility(self) -> str | None:
        source = self.source
        if source.transposed:  # compressed-tensors packs only nn.Linear
            return f"the layers of model type {source.config.model_type!r} are not nn.Linear"
        if reshaped := [name for name in source.shapes if name not in self.keys]:
            if reshaped[0] in source.expert_parts:
                return "its checkpoints stack the experts, and compressed-tensors needs them split"
            return f"its checkpoints store {reshaped[0]} in another shape"
        inputs = self.activations
        is_calibrated = inputs and (inputs.is_static or inputs.format.has_tensor_scale)
        if is_calibrated and any(map(get_experts_module, self.matrices)):
            return f"experts take no --activations {self.settings.activations}; try fp8 or int8"
        if not any(map(self._layout.is_quantizable, source.matrices)):
            return "vLLM is not known to read any of its blocks' layers quantized; try --for torch"
        return architectures.get_incompatibility(source)

    def _find_kv_scales(self) -> dict[str, str]:
        """Map the key of each KV cache scale to its name in `Writer.ranges`."""
        scales: dict[str, str] = {}
        for block in self.source.blocks:
            attention = f"{block}.self_attn"
            has_keys = any(f"{attention}.{k}_proj.weight" in self.matrices for k in ("k", "qkv"))
            if not has_keys or f"{attention}.o_proj.weight" not in self.matrices:
                raise MenobitError(f"--kv-cache needs standard attention, which {block} lacks.")
            prefix = self.keys[f"{attention}.o_proj.weight"].rsplit(".", 2)[0]
            scales |= {f"{prefix}.k_scale": f"{block}.keys", f"{prefix}.v_scale": f"{block}.values"}
        return scales


def _is_stored_by_row(scheme: Scheme) -> bool:
    """Whether every tensor that stores a matrix has as many rows as the matrix."""
    return all(len(spec) == 256 for spec in packing.create_specs(scheme, (256, 256)).values())
