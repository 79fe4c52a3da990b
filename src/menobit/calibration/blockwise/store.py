"""Each parameter as it will be written, kept in a `ResumeStore` until the last one is ready."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import call, setitem

import torch
from torch import Tensor

from menobit.calibration.interfaces import Formats, QuantizedLayer
from menobit.calibration.records import RecordTable
from menobit.calibration.tasks import flatten_matrix, unflatten_matrix
from menobit.errors import MenobitError
from menobit.formats import QuantizedMatrix
from menobit.infra.resume_store import ResumeStore
from menobit.infra.transfers import move_to_device, move_to_host
from menobit.models.execution.blockwise_model import WeightReader
from menobit.models.layer_group import LayerGroup
from menobit.targets.base import Writer

_MAX_ROUNDING_ERROR = 0.2  # relative; twice that of 4.5 bits without calibration
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 19, 1 << 26  # weights in each step of a checksum


@dataclass(frozen=True)
class LayerSummary:
    checksum: int  # of the dequantized weights
    damping: float
    input_range: Tensor | None
    unreached_expert: str | None  # the matrix's expert, if no calibration token reached it


@dataclass(frozen=True)
class ParameterStore:
    """Only rank 0 stores parameters."""

    resume_store: ResumeStore
    formats: Formats
    submit: Callable[..., None] = call  # runs a write

    @property
    def _summaries(self) -> RecordTable[LayerSummary]:
        return RecordTable(self.resume_store, "summary", LayerSummary)

    @contextmanager
    def write_in_background(self) -> Iterator[ParameterStore]:
        """Yield a store whose writes run in a thread, and wait for them at the end."""
        futures: list[Future[None]] = []
        with ThreadPoolExecutor(1) as thread:
            yield replace(self, submit=lambda *write: futures.append(thread.submit(*write)))
        for future in futures:
            future.result()

    def save_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        if self.resume_store.process_group.is_rank_zero:
            for name, values in move_to_host(dict(tensors)).items():
                self.submit(setitem, self.resume_store, name, values)

    def save_layers(
        self, groups: Iterable[LayerGroup], layers: Mapping[str, QuantizedLayer]
    ) -> dict[str, Tensor]:
        """Return the dequantized weights, which stay on their device."""
        weights, records = {}, {}
        for name, layer in layers.items():
            matrix, scales = layer.matrix, layer.transform.scales
            if scales is not None:
                matrix = replace(matrix, channel_scales=move_to_device(scales, matrix.codes.device))
            weights[name] = matrix.dequantize()
            if self.resume_store.process_group.is_rank_zero:
                # Verification decodes on the host, whose input transforms round unlike a GPU's.
                is_portable = weights[name].is_cpu or not matrix.has_transform
                checksum = _compute_checksum(weights[name]) if is_portable else None
                records[name] = flatten_matrix(matrix), checksum, layer.input_range
        experts = {
            n: group.expert_name for group in groups if group.is_routed for n in group.matrices
        }
        for name, (tensors, checksum, input_range) in move_to_host(records).items():
            damping = layers[name].damping
            expert = experts.get(name) if damping is None else None
            self.submit(self._write_layer, name, tensors, checksum, damping, input_range, expert)
        return weights

    def _write_layer(
        self,
        name: str,
        tensors: dict[str, Tensor],
        checksum: Tensor | None,
        damping: float | None,
        input_range: Tensor | None,
        expert: str | None,
    ) -> None:
        if checksum is None:
            checksum = _compute_checksum(unflatten_matrix(self.formats[name], tensors).dequantize())
        self.resume_store[name] = tensors
        self._summaries[name] = LayerSummary(int(checksum), damping or 0.0, input_range, expert)

    def save_cache_ranges(self, block: str, ranges: Mapping[str, Tensor]) -> None:
        gather = self.resume_store.process_group.all_gather_object
        merged = {name: torch.stack(torch.cat(gather(ranges[name])).aminmax()) for name in ranges}
        self.resume_store[f"cache ranges of {block}"] = merged

    def read_parameter(self, name: str) -> QuantizedMatrix | Tensor:
        record = self.resume_store[name]
        return record if torch.is_tensor(record) else unflatten_matrix(self.formats[name], record)

    def read_summaries(self) -> dict[str, LayerSummary]:
        return {name: summary for name in self.formats if (summary := self._summaries.get(name))}

    def set_writer_ranges(self, writer: Writer, blocks: Iterable[str]) -> None:
        for block in blocks:
            writer.ranges |= self.resume_store[f"cache ranges of {block}"]
        for name, summary in self.read_summaries().items():
            if summary.input_range is not None:
                writer.ranges[name] = summary.input_range

    def wrap_with_checks(self, read: WeightReader, approximated: Container[str]) -> WeightReader:
        """Return a reader of the written file that rejects anything but what was computed."""

        def read_and_check(name: str) -> Tensor:
            values = read(name)
            if name in approximated:
                stored = self.read_parameter(name)
                expected = stored.float() if isinstance(stored, Tensor) else stored.dequantize()
                is_equal = bool(
                    values.float().dist(expected) <= _MAX_ROUNDING_ERROR * expected.norm()
                )
            elif summary := self._summaries.get(name):
                is_equal = int(_compute_checksum(values.flatten(1))) == summary.checksum
            else:  # a vector may be stored as 1 + w, which adds float32's rounding error
                is_equal = torch.allclose(values.cpu(), self.resume_store[name], 1e-6, 1e-6)
            if not is_equal:
                self.resume_store.discard()  # it may be what is corrupt
                raise MenobitError(
                    f"The written file disagrees with what was computed for {name}, so it was "
                    "discarded. The disk or memory may be faulty."
                )
            return values

        return read_and_check


def _compute_checksum(values: Tensor) -> Tensor:
    """Return a position-weighted sum of the bit patterns, which is the same on any device."""
    row_sums, column_sums = [], values.new_zeros(values.shape[1], dtype=torch.int32)
    chunk_size = _CPU_CHUNK_SIZE if values.is_cpu else _GPU_CHUNK_SIZE
    for rows in values.split(max(1, chunk_size // values.shape[1])):
        bits = (rows.float() + 0.0).view(torch.int32)  # -0 becomes 0
        bits += bits >> 16  # or else two changes of sign would cancel
        row_sums.append(bits.sum(1, dtype=torch.int32))
        column_sums += bits.sum(0, dtype=torch.int32)
    sums = torch.cat([*row_sums, column_sums])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
