"""The user's choice of rounding, clipping and transforms, and the dispatch to their algorithms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from menobit.algorithms.clipping import CLIP_METHODS, find_clip_bounds
from menobit.algorithms.gptq import solve_problems
from menobit.algorithms.hessian import has_kernel_scale_search
from menobit.algorithms.outliers import attach_outliers, remove_outliers
from menobit.algorithms.problem import Problem
from menobit.algorithms.rtn import Range, quantize_nearest
from menobit.algorithms.statistics import CalibrationStatistics
from menobit.errors import MenobitError
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.rotated import RotatedFormat

ROUNDINGS = ("nearest", "search", "gptq", "gptq-corrected")
TRANSFORMS = ("smoothquant", "awq", "hadamard")
SCALE_CANDIDATE_COUNT = 32

type Clip = str | float | None


@dataclass(frozen=True)
class MethodConfig:
    rounding: str = "nearest"
    clip: Clip = None
    transforms: tuple[str, ...] = ()

    @classmethod
    def from_arguments(
        cls, rounding: str, clip: Clip, transform: str | Sequence[str] | None
    ) -> MethodConfig:
        transforms = [transform] if isinstance(transform, str) else transform or ()
        if isinstance(clip, str):
            clip = _parse_choice(clip, CLIP_METHODS, "clip")
        elif clip is not None and (isinstance(clip, bool) or not 0 < clip < 1e6):
            names = ", ".join(CLIP_METHODS)
            raise MenobitError(f"clip must be one of {names}, or a number of σ above 0.")
        parsed = tuple(_parse_choice(name, TRANSFORMS, "transform") for name in transforms)
        return cls(_parse_choice(rounding, ROUNDINGS, "method"), clip, parsed)

    @property
    def uses_gptq(self) -> bool:
        return self.rounding.startswith("gptq")

    @property
    def uses_statistics(self) -> bool:
        return self.uses_gptq or self.clip == "search"

    @property
    def has_channel_scales(self) -> bool:
        return bool({"smoothquant", "awq"} & set(self.transforms))

    def check_inputs(self, has_inputs: bool, argument: str) -> None:
        if not has_inputs and (self.uses_gptq or self.has_channel_scales):
            name = self.rounding if self.uses_gptq else " and ".join(self.transforms)
            raise MenobitError(f"{name} needs calibration inputs: pass `{argument}`.")

    def check_format(self, format: Format, shape: tuple[int, int], name: str) -> None:
        if reason := self.get_incompatibility(format, shape):
            raise MenobitError(f"{name} cannot be {format.name}: {reason}.")

    def get_incompatibility(self, format: Format, shape: tuple[int, int]) -> str | None:
        codebook, is_nearest = format.codebook, self.rounding == "nearest"
        if not format.supports_width(shape[1]):
            block_size = max(format.superblock_size, format.vector_dim)
            return f"its rows of {shape[1]} are not whole blocks of {block_size}"
        if format.outlier_count >= shape[0] * shape[1]:
            return f"{format.outlier_count} outliers would leave no weight to round"
        if self.clip and not _can_clip(format):
            return "that format cannot be clipped"
        if self.transforms and format.has_own_rotation:
            return "that format scales and rotates its channels itself, so it takes no transform"
        if self.clip in ("gaussian", "laplace") and not (codebook and codebook.is_uniform):
            return 'ACIQ is for evenly spaced integers; use clip="search"'
        if format.ties == "away" and (not is_nearest or format.name.startswith("nf4")):
            return "a tie rule applies only to the nearest rounding of integers and floats"
        return None

    def quantize_matrix(
        self,
        matrix: Tensor,
        format: Format,
        statistics: CalibrationStatistics | None = None,
        default_bounds: Range | None = None,
    ) -> QuantizedMatrix:
        """Quantize `[rows, columns]`. Without `statistics`, GPTQ reduces to the scale search."""
        correction = statistics.corrections[0] if statistics and statistics.corrections else None
        problem = Problem(matrix, format, correction=correction, bounds=default_bounds)
        return self.quantize_matrices([problem], [statistics])[0]

    def quantize_matrices(
        self,
        problems: Sequence[Problem],
        statistics: Sequence[CalibrationStatistics | None],
        candidate_count: int = SCALE_CANDIDATE_COUNT,
        sweep_count: int = 0,
    ) -> list[QuantizedMatrix]:
        """Each problem takes its factor from `statistics`. A clip replaces its `bounds`."""
        outliers = [remove_outliers(problem.weight, problem.format) for problem in problems]
        prepared = [
            self._prepare_problem(replace(problem, weight=dense), entry)
            for problem, (dense, _), entry in zip(problems, outliers, statistics, strict=True)
        ]
        pending = [entry for entry in prepared if isinstance(entry, Problem)]
        candidate_count = 1 if self.rounding == "nearest" else candidate_count
        solutions, matrices = iter(solve_problems(pending, candidate_count, sweep_count)), []
        for problem, entry, (dense, indices) in zip(problems, prepared, outliers, strict=True):
            matrix = next(solutions).matrix if isinstance(entry, Problem) else entry
            if indices is not None:
                uses_gptq = isinstance(entry, Problem) and entry.factor is not None
                matrix = attach_outliers(matrix, problem.weight, dense, indices, uses_gptq)
            matrices.append(matrix)
        return matrices

    def _prepare_problem(
        self, problem: Problem, statistics: CalibrationStatistics | None
    ) -> Problem | QuantizedMatrix:
        """Return the problem for the solver, or the result if rounding to nearest gives it."""
        factor = statistics.factor if statistics and self.uses_gptq else None
        weight, format, is_nearest = problem.weight, problem.format, self.rounding == "nearest"
        if not _can_clip(format) or isinstance(format, RotatedFormat):
            return replace(problem, factor=factor, bounds=None)
        has_own_scales = is_nearest or factor or has_kernel_scale_search(format)
        clip, bounds = self.clip or (None if has_own_scales else "search"), problem.bounds
        if clip:
            importance = statistics.mean_squares if statistics else None
            bounds = find_clip_bounds(weight, format, clip, importance)
        if factor is None and (is_nearest or bounds):
            return quantize_nearest(weight, format, bounds)
        return replace(problem, factor=factor, bounds=bounds)


def check_representable(values: Tensor, format: Format, name: str) -> None:
    if not format.can_represent(absmax := check_finite(values, name)):
        raise MenobitError(
            f"{name} has values up to {absmax:.3g}, which {format.name} cannot hold. "
            "Use float32 scales, as in int4-g64-f32, or bf16."
        )


def check_finite(values: Tensor, name: str) -> float:
    """Return the absolute maximum, and raise if `values` hold NaN or infinity."""
    if not (absmax := compute_absmax(values)) < float("inf"):
        raise MenobitError(f"{name} holds NaN or infinity.")
    return absmax


def compute_absmax(values: Tensor) -> float:
    minimum, maximum = values.detach().aminmax()
    return float(maximum.maximum(-minimum))


def _can_clip(format: Format) -> bool:
    return format.codebook is not None and format.is_scalar and not format.sub_scales


def _parse_choice(name: str, choices: Sequence[str], kind: str) -> str:
    if (normalized := str(name).strip().lower()) not in choices:
        raise MenobitError(f"There is no {kind} {name!r}. Choose from: {', '.join(choices)}.")
    return normalized
