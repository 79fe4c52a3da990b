"""Mixture-of-experts modules with an `nn.Linear` for each projection of each expert.

transformers stacks the experts' weights in fused parameters. `split_experts` unstacks them, so that
all other code handles plain matrices.
"""

import copy
import inspect
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from menobit.nn.hooks import get_tensor_owner

_PROBE_EXPERTS, _PROBE_WIDTH, _PROBE_TOKENS = 3, 4, 6  # sizes for `_is_split_equivalent`
_ROUTER_PATTERN = re.compile(r"(\w*_)?(router|gate)")


@dataclass(frozen=True)
class ExpertSlice:
    """The location of one expert's weight or bias in a fused parameter."""

    fused_name: str
    fused_shape: tuple[int, ...]
    expert_index: int
    expert_count: int
    is_transposed: bool = False
    row_range: tuple[int, int | None, int] = (0, None, 1)  # start, stop and step

    def get_view(self, fused: Tensor) -> Tensor:
        """Return a writable view of `fused`: a bias, or a weight as `[rows, columns]`."""
        view = fused.unflatten(0, (self.expert_count, -1))[self.expert_index]
        view = view[0] if len(fused) == self.expert_count else view  # DBRX has no expert axis
        return (view.T if self.is_transposed else view)[slice(*self.row_range)]


class Routing(NamedTuple):
    inputs: Tensor  # [tokens, hidden_size]
    expert_indices: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k]

    def split_by_expert(self, expert_count: int) -> dict[int, tuple[Tensor, Tensor]]:
        """Return the tokens' indices and routing weights for each expert that has any.

        It synchronizes a GPU once. Indices from `expert_count` on are zero-computation experts.
        """
        indices, order = self.expert_indices.flatten().sort(stable=True)
        bounds = torch.arange(expert_count + 1, dtype=indices.dtype, device=indices.device)
        ranges = pairwise(torch.searchsorted(indices, bounds).tolist())
        tokens, weights = order // self.expert_indices.shape[1], self.weights.flatten()[order]
        return {i: (tokens[a:b], weights[a:b]) for i, (a, b) in enumerate(ranges) if a < b}


class SplitModule(nn.Module):
    """Replaces a module with fused parameters. Expert `i` is the child named `str(i)`."""

    fused: Any

    def __init__(self, fused: nn.Module, experts: list[nn.Module]) -> None:
        super().__init__()
        self.num_experts = len(experts)
        self.slices: dict[str, ExpertSlice] = {}  # by parameter name, relative to this module
        vars(self)["fused"] = fused  # not a child: only its attributes and methods are used
        for index, expert in enumerate(experts):
            self.add_module(str(index), expert)

    def __getitem__(self, index: int) -> Any:
        return self._modules[str(index)]


class Experts(SplitModule):
    """Each expert has `up_proj`, `down_proj` and usually `gate_proj`."""

    has_row_per_token = True

    def get_routing(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Routing:
        """Normalize the arguments of `forward` to the form that calibration uses."""
        return Routing(hidden_states.flatten(0, -2), *args, *kwargs.values())

    def compute_activations(self, index: int, inputs: Tensor) -> Tensor:
        """Return the input of expert `index`'s `down_proj`."""
        expert, fused = self[index], self.fused
        up = expert.up_proj(inputs)
        if not hasattr(expert, "gate_proj"):
            return fused.act_fn(up)
        gate = expert.gate_proj(inputs)
        if hasattr(fused, "_apply_gate"):
            axis = -2 if fused.is_concatenated else -1
            return fused._apply_gate(torch.stack([gate, up], axis).flatten(-2))
        return (getattr(fused, "act_fn", None) or fused.mlp.activation_fn)(gate) * up

    def compute_outputs(self, index: int, activations: Tensor) -> Tensor:
        outputs = self[index].down_proj(activations)
        if not getattr(self.fused, "has_post_expert_norm", False):
            return outputs
        ids = torch.full((len(outputs),), index, device=outputs.device)
        return self.fused._apply_post_expert_norm(outputs, ids)

    def mix_outputs(self, routing: Routing) -> Tensor:
        mixed = torch.zeros_like(routing.inputs)
        for index, (tokens, weights) in routing.split_by_expert(self.num_experts).items():
            activations = self.compute_activations(index, routing.inputs.index_select(0, tokens))
            outputs = self.compute_outputs(index, activations) * weights[:, None]
            mixed.index_add_(0, tokens, outputs.to(mixed.dtype))
        return mixed

    def forward(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        routing = self.get_routing(hidden_states, *args, **kwargs)
        return self.mix_outputs(routing).view_as(hidden_states)

    def create_probe_args(self, inputs: Tensor) -> tuple[Any, ...]:
        indices = torch.arange(2 * len(inputs)).view(-1, 2) % self.num_experts
        return inputs, indices, inputs[:, :2].abs()


class ScaledInputExperts(Experts):
    """Llama 4: every expert receives every token, scaled by a mostly zero routing weight."""

    has_row_per_token = False

    def get_routing(self, hidden_states: Tensor, *_: Tensor, **__: Tensor) -> Routing:
        rows = hidden_states.any(-1).nonzero()
        indices = rows // (len(hidden_states) // self.num_experts)
        return Routing(hidden_states[rows[:, 0]], indices, hidden_states.new_ones(rows.shape))

    def forward(self, hidden_states: Tensor, *_: Tensor, **__: Tensor) -> Tensor:
        outputs = torch.zeros_like(hidden_states)
        outputs[hidden_states.any(-1)] = self.mix_outputs(self.get_routing(hidden_states))
        return outputs

    def create_probe_args(self, inputs: Tensor) -> tuple[Any, ...]:
        return (inputs * (inputs[:, :1] > 0),)


class SortedLinears(SplitModule):
    """JetMoE: each expert is one matrix, and the tokens arrive sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return torch.cat([self[i](rows) for i, rows in enumerate(inputs.split(expert_size))])

    def create_probe_args(self, inputs: Tensor) -> tuple[Any, ...]:
        return inputs, [len(inputs) // self.num_experts] * self.num_experts


@dataclass(frozen=True)
class _Projection:
    """One projection of all experts, and the fused parameter that holds it."""

    name: str  # within an expert
    fused_name: str
    is_transposed: bool
    half: int | None = None  # 0 for gate and 1 for up, if one parameter holds both
    is_interleaved: bool = False

    def create_slice(self, module: Any, expert: int, suffix: str) -> ExpertSlice:
        shape = tuple(module.get_parameter(name := self.fused_name + suffix).shape)
        is_transposed = self.is_transposed and not suffix
        rows: tuple[int, int | None, int] = (0, None, 1)
        if self.half is not None:
            row_count = shape[-1 if is_transposed else 1] // 2
            start = self.half * row_count
            rows = (self.half, None, 2) if self.is_interleaved else (start, start + row_count, 1)
        return ExpertSlice(name, shape, expert, int(module.num_experts), is_transposed, rows)


def split_experts(model: nn.Module) -> dict[str, ExpertSlice]:
    """Replace each fused module whose `SplitModule` computes the same outputs.

    Return each new parameter's slice of the fused parameter, whose memory it shares unless the
    model is on the meta device.
    """
    slices = {}
    for prefix, module in list(model.named_modules()):
        if (projections := _list_projections(module)) and _is_split_equivalent(module, projections):
            model.set_submodule(prefix, split := _split_module(module, projections))
            for name, view in split.slices.items():
                slices[f"{prefix}.{name}"] = replace(view, fused_name=f"{prefix}.{view.fused_name}")
    return slices


def join_experts(model: nn.Module) -> None:
    """Revert `split_experts`. The experts' layers must not be packed."""
    for prefix, split in list(model.named_modules()):
        if not isinstance(split, SplitModule):
            continue
        fused: dict[str, nn.Parameter] = {}
        for name, expert_slice in split.slices.items():
            values = split.get_parameter(name)
            if expert_slice.fused_name not in fused:
                empty = values.data.new_empty(expert_slice.fused_shape)
                fused[expert_slice.fused_name] = nn.Parameter(empty, values.requires_grad)
            expert_slice.get_view(fused[expert_slice.fused_name].data).copy_(values.data)
        for name, parameter in fused.items():
            setattr(*get_tensor_owner(split.fused, name), parameter)
        model.set_submodule(prefix, split.fused.train(split.training))


def list_router_names(module: nn.Module) -> list[str]:
    """Return the names of the children of `module` that select or weight experts."""
    children = dict(module.named_children())
    is_moe = "experts" in children or any(isinstance(c, SplitModule) for c in children.values())
    return [name for name in children if is_moe and _ROUTER_PATTERN.fullmatch(name)]


def _list_projections(module: Any) -> list[_Projection]:
    if isinstance(module, SplitModule) or not hasattr(module, "num_experts"):
        return []
    shapes = {name: p.shape for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
    if shapes.keys() == {"gate_up_proj", "down_proj"}:
        is_transposed = shapes["gate_up_proj"][1] == shapes["down_proj"][2]
        is_interleaved = not getattr(module, "is_concatenated", True)
        return [
            _Projection("gate_proj", "gate_up_proj", is_transposed, 0, is_interleaved),
            _Projection("up_proj", "gate_up_proj", is_transposed, 1, is_interleaved),
            _Projection("down_proj", "down_proj", is_transposed),
        ]
    if shapes.keys() == {"up_proj", "down_proj"}:
        is_transposed = getattr(module, "is_transposed", False)
        return [_Projection(name, name, is_transposed) for name in ("up_proj", "down_proj")]
    if shapes.keys() == {"weight"}:
        return [_Projection("", "weight", False)]
    if all(hasattr(getattr(module, "mlp", None), name) for name in ("w1", "v1", "w2")):  # DBRX
        names = {"gate_proj": "mlp.w1", "up_proj": "mlp.v1", "down_proj": "mlp.w2"}
        return [_Projection(name, fused, name == "down_proj") for name, fused in names.items()]
    return []


def _split_module(module: Any, projections: list[_Projection]) -> Any:
    """Return the `SplitModule` for `module`, and delete the fused parameters from `module`."""
    slices: dict[str, ExpertSlice] = {}

    def create_linear(projection: _Projection, expert: int) -> nn.Linear:
        linear = nn.Linear.__new__(nn.Linear)  # initializing thousands of layers is slow
        nn.Module.__init__(linear)
        linear.register_parameter("bias", None)
        path = f"{expert}.{projection.name}".removesuffix(".")
        suffixes = {"weight": ""}  # what each parameter adds to the fused weight's name
        if getattr(module, f"{projection.fused_name}_bias", None) is not None:
            suffixes["bias"] = "_bias"
        for attribute, suffix in suffixes.items():
            view = slices[f"{path}.{attribute}"] = projection.create_slice(module, expert, suffix)
            fused = module.get_parameter(view.fused_name)
            setattr(linear, attribute, nn.Parameter(view.get_view(fused.data), fused.requires_grad))
        linear.out_features, linear.in_features = linear.weight.shape
        return linear

    indices = range(int(module.num_experts))
    split: SplitModule
    if len(projections) == 1:
        split = SortedLinears(module, [create_linear(projections[0], i) for i in indices])
    else:
        is_routed = len(inspect.signature(module.forward).parameters) > 1
        experts = [{p.name: create_linear(p, i) for p in projections} for i in indices]
        split_class = Experts if is_routed else ScaledInputExperts
        split = split_class(module, [nn.ModuleDict(layers) for layers in experts])
    for name in {expert_slice.fused_name for expert_slice in slices.values()}:
        delattr(*get_tensor_owner(module, name))
    for name, child in module.named_children():
        if child.state_dict():
            split.add_module(name, child)
    split.slices = slices
    return split.train(module.training)


@torch.no_grad()
def _is_split_equivalent(module: Any, projections: list[_Projection]) -> bool:
    """Compare fused and split outputs on a copy with a few narrow experts and random weights."""
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            probe = _create_probe(module, projections, randn)
            split = _split_module(copy.deepcopy(probe), projections)
            width = next(layer for layer in split.modules() if type(layer) is nn.Linear).in_features
            args = split.create_probe_args(randn((_PROBE_TOKENS, width)))
            expected = inspect.unwrap(type(probe).forward)(probe, *args).flatten()
            error = (split(*args).flatten() - expected).norm()
    except AttributeError, IndexError, RuntimeError, TypeError:  # `forward` takes other arguments
        return False
    dropped_tensors = [*probe.buffers(recurse=False), *split.fused.parameters(recurse=False)]
    return not dropped_tensors and bool(error < 1e-4 * expected.norm())


def _create_probe(module: Any, projections: list[_Projection], randn: partial[Tensor]) -> Any:
    count = min(int(module.num_experts), _PROBE_EXPERTS)
    shapes = {name: list(parameter.shape) for name, parameter in module.named_parameters()}
    for projection in projections:
        is_down = projection.name == "down_proj"
        width = _PROBE_WIDTH * (1 if projection.half is None else 2)
        if len(shape := shapes[projection.fused_name]) == 2:
            shape[0] = count * width
        else:
            shape[0], shape[2 if is_down != projection.is_transposed else 1] = count, width
        if bias_shape := shapes.get(f"{projection.fused_name}_bias"):
            bias_shape[:] = count, bias_shape[1] if is_down else width
    memo = {id(p): nn.Parameter(randn(shapes[name])) for name, p in module.named_parameters()}
    probe = copy.deepcopy(module, memo)  # `memo` substitutes the random parameters
    probe.num_experts, probe.ffn_hidden_size = count, _PROBE_WIDTH
    return probe
