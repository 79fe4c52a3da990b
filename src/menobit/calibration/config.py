"""The presets behind `--effort`. Data is counted in sequences of up to 512 tokens."""

import math
from dataclasses import dataclass, replace

from menobit.algorithms.method import MethodConfig
from menobit.errors import MenobitError

# Every sequence's activations are kept, so above this count a wider model gets fewer sequences.
_SEQUENCES_AT_ANY_WIDTH = 384
_MAX_SEQUENCES_TIMES_WIDTH = 768 * 576
_SEQUENCES_PER_CHANNEL = 3 / 32
_GRADIENT_FRACTION = 1 / 4  # of the sequences that the width calls for
# Limits on `grow_tokens`. A mixture's is lower, since a GPU cannot offload its experts' inputs.
_MAX_SEQUENCE_COUNT = 2048
_MAX_DENSE_SEQUENCES_TIMES_WIDTH, _MAX_MIXTURE_SEQUENCES_TIMES_WIDTH = 2048 * 4096, 512 * 2048


@dataclass(frozen=True, kw_only=True)
class CalibrationConfig:
    """The defaults are those of `--effort fast`."""

    name: str
    method: MethodConfig = MethodConfig("gptq")  # noqa: RUF009 (it is frozen)
    correct_upstream_error: bool = False
    use_output_hessian: bool = True  # if there are enough gradient tokens for one
    rotate_residual: bool = False  # only with `reparameterize`
    sequence_count: int = 16
    max_width_sequence_count: int = 16  # the most that a wide model gets, for its larger Hessians
    cuda_token_ratio: int = 4  # to a CPU's tokens
    sparsity_exponent: float = 0.0  # tokens grow with this power of experts ÷ active experts
    sensitivity_sequence_count: int = 4
    gradient_sequence_count: int = 4
    scale_candidate_count: int = 16  # tried for each group of weights
    annealing_sweep_count: int = 0
    ridge: float = 0.0  # see `collect_statistics`
    tuning_sequence_count: int = 0
    min_tuning_kl: float = math.inf  # the estimated KL from which norms and biases are tuned
    verification_length: int = 128  # the tokens of each held-out sequence that are scored
    max_answer_tokens: int = 16  # of the sample answers in the report

    def scale_to_width(self, width: int) -> CalibrationConfig:
        maximum = max(_SEQUENCES_AT_ANY_WIDTH, _MAX_SEQUENCES_TIMES_WIDTH // width)
        minimum = min(self.max_width_sequence_count, int(_SEQUENCES_PER_CHANNEL * width), maximum)
        gradient_count = max(self.gradient_sequence_count, int(_GRADIENT_FRACTION * minimum))
        return replace(
            self,
            sequence_count=min(max(self.sequence_count, minimum), maximum),
            sensitivity_sequence_count=max(self.sensitivity_sequence_count, gradient_count),
            gradient_sequence_count=gradient_count,
        )

    def grow_tokens(
        self, width: int, active_fraction: float, device_type: str
    ) -> CalibrationConfig:
        """Add sequences on CUDA, and for experts that each see `active_fraction` of the tokens."""
        ratio = active_fraction**-self.sparsity_exponent
        ratio *= self.cuda_token_ratio if device_type == "cuda" else 1
        is_dense = active_fraction == 1
        limit = _MAX_DENSE_SEQUENCES_TIMES_WIDTH if is_dense else _MAX_MIXTURE_SEQUENCES_TIMES_WIDTH
        count = min(round(ratio * self.sequence_count), limit // width, _MAX_SEQUENCE_COUNT)
        return replace(self, sequence_count=max(count, self.sequence_count))

    def scale_to_length(self, length_ratio: float, min_count: int) -> CalibrationConfig:
        """Count the same tokens in sequences `length_ratio` times as long. Apply it last.

        Each count is at least `min_count`. Tuning keeps its sequences' length, and so its count.
        """

        def convert_count(count: int) -> int:
            return max(min_count, round(count / length_ratio))

        return replace(
            self,
            sequence_count=convert_count(self.sequence_count),
            sensitivity_sequence_count=convert_count(self.sensitivity_sequence_count),
            gradient_sequence_count=convert_count(self.gradient_sequence_count),
        )


_FAST = CalibrationConfig(name="fast")
_DEFAULT = CalibrationConfig(
    name="default",
    correct_upstream_error=True,
    rotate_residual=True,
    sequence_count=208,
    max_width_sequence_count=208,
    cuda_token_ratio=2,
    sparsity_exponent=0.5,
    sensitivity_sequence_count=32,
    gradient_sequence_count=32,
    scale_candidate_count=48,
    annealing_sweep_count=64,
    ridge=0.3,
    tuning_sequence_count=32,
    min_tuning_kl=0.15,  # with this much text, GPTQ leaves less for tuning to gain
    verification_length=512,
    max_answer_tokens=32,
)
# For a target with `has_brief_calibration`, whose runtime's own quantizer takes only seconds.
_REDUCED_DEFAULT = replace(
    _DEFAULT,
    sequence_count=96,
    max_width_sequence_count=192,
    sensitivity_sequence_count=24,
    gradient_sequence_count=16,
    scale_candidate_count=32,
    annealing_sweep_count=16,
    ridge=0.4,
    min_tuning_kl=0.05,
)
_MAX = replace(
    _DEFAULT,
    name="max",
    sequence_count=544,
    max_width_sequence_count=544,
    cuda_token_ratio=5,
    sensitivity_sequence_count=64,
    gradient_sequence_count=64,
    scale_candidate_count=64,
    annealing_sweep_count=100,
    ridge=0.25,
    tuning_sequence_count=96,
    min_tuning_kl=0.01,
    max_answer_tokens=40,
)
PRESETS = {config.name: config for config in (_FAST, _DEFAULT, _MAX)}


def get_preset(name: str, is_reduced: bool = False) -> CalibrationConfig:
    if name not in PRESETS:
        raise MenobitError(f"There is no effort {name!r}. Choose from: {', '.join(PRESETS)}.")
    return _REDUCED_DEFAULT if is_reduced and name == "default" else PRESETS[name]
