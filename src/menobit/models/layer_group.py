"""Layers that read one activation, and so share one Hessian."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from torch import Tensor, nn

from menobit.nn.experts import Experts
from menobit.nn.hooks import patch_forward


@dataclass(frozen=True)
class LayerGroup:
    """The matrices that read one activation, such as an attention's query, key and value.

    The input of a mixture of experts is a group too, which may have no matrices of its own.
    """

    matrices: tuple[str, ...]
    input_module: str  # the module that receives the activation, or the group's `Experts`
    expert: int | None = None
    is_routed: bool = False  # whether it sees only the tokens that a router sent to it
    # The module, such as the attention or the MLP, that returns this group's output.
    branch: str | None = None
    branch_returns_tuple: bool = False
    # The factor with which that output is added to the residual stream, or 0 if there is none.
    residual_gain: float = 0.0
    is_lookup: bool = False  # an embedding, whose Hessian comes from gradients and not from inputs
    is_tied: bool = False  # a linear layer that also serves as an embedding
    kernel_size: int = 0  # a convolution's columns for each input channel

    @property
    def name(self) -> str:
        return self.matrices[0] if self.matrices else self.input_module

    @property
    def expert_name(self) -> str:
        return self.input_module + ("" if self.expert is None else f".{self.expert}")

    @property
    def is_expert_output(self) -> bool:
        return self.expert is not None and self.name.endswith("down_proj.weight")

    def with_prefix(self, block: str) -> LayerGroup:
        """Return a copy in which the names, which are relative to `block`, are fully qualified."""
        return replace(
            self,
            matrices=tuple(f"{block}.{name}" for name in self.matrices),
            input_module=f"{block}.{self.input_module}",
            branch=self.branch and f"{block}.{self.branch}",
        )

    def map_channels(self, function: Callable[[Tensor, int], Tensor], rows: Tensor) -> Tensor:
        """Apply `function(values, channel_axis)` to weights or inputs, `[count, columns]`."""
        return function(rows.unflatten(1, (-1, self.kernel_size or 1)), 1).flatten(1)

    def skip_branch(self, root: nn.Module, output: Tensor) -> AbstractContextManager[None]:
        """Make the group's branch return `output` without running."""
        output = output.clone()  # some blocks add to it in place
        returned = (output, None) if self.branch_returns_tuple else output
        return patch_forward(root.get_submodule(self.branch or ""), lambda *_, **__: returned)


def iterate_expert_groups(name: str, experts: Experts) -> Iterator[LayerGroup]:
    *first, last = experts[0]
    for index in range(experts.num_experts):
        for projections in (first, [last]):
            matrices = tuple(f"{name}.{index}.{projection}.weight" for projection in projections)
            yield LayerGroup(matrices, name, index, is_routed=True)
