"""Which of vLLM's kernels run a scheme, and the sets of kernels that `--kernels` selects.

Marlin runs 4-bit and symmetric 8-bit integers, as SGLang does. Humming runs 2 to 8 bits, with
16-bit or int8 inputs. vLLM's CPU kernel runs only 4 bits.
"""

from collections.abc import Collection, Iterable

from menobit.errors import MenobitError
from menobit.targets.vllm.architectures import VLLM_VERSION
from menobit.targets.vllm.schemes import Scheme

ALL_KERNELS, MARLIN, PORTABLE = "", "marlin", "portable"
CPU_TILE_SIZE = 32  # it must divide both dimensions of a 4-bit matrix
# Otherwise vLLM selects Machete or Marlin for 4-bit weights, and they do not quantize inputs.
HUMMING_FLAG = "--linear-backend humming"


def parse_kernels(name: str) -> str:
    if name not in (ALL_KERNELS, "all", MARLIN, PORTABLE):
        raise MenobitError(f"--kernels must be all, {MARLIN} or {PORTABLE}, not {name!r}.")
    return ALL_KERNELS if name == "all" else name


def is_allowed(scheme: Scheme, kernels: str) -> bool:
    """Whether `--format`, `--set` or a recipe may name `scheme`."""
    if kernels == ALL_KERNELS or not (codebook := scheme.weights.codebook):
        return True
    if not scheme.is_packed_integer:
        is_w8a8 = bool(scheme.inputs) and codebook.bits == 8
        return kernels == MARLIN or is_w8a8
    if kernels == MARLIN:  # Machete runs 8-bit zero points on Hopper
        return codebook.bits in (4, 8) and not scheme.inputs
    return codebook.bits == 4 and not scheme.inputs and not scheme.weights.offset


def is_offered(scheme: Scheme, kernels: str) -> bool:
    """Whether a budget may choose `scheme`, which `is_allowed`.

    Weight-only FP4 and FP8 are omitted: integers of the same size have a lower error.
    """
    if needs_hopper(scheme) or (kernels != ALL_KERNELS and needs_humming(scheme)):
        return False
    return bool(scheme.inputs) or scheme.is_integer or not scheme.weights.codebook


def needs_humming(scheme: Scheme) -> bool:
    if not scheme.is_packed_integer or needs_hopper(scheme):
        return False
    is_marlin_type = scheme.bits == 4 or (scheme.bits == 8 and not scheme.weights.offset)
    return bool(scheme.inputs) or not is_marlin_type


def needs_hopper(scheme: Scheme) -> bool:
    """Whether it is CUTLASS's W4A8, whose inputs are FP8."""
    codebook = scheme.inputs.format.codebook if scheme.inputs else None
    return scheme.is_packed_integer and codebook is not None and not codebook.is_uniform


def supports_embedding(scheme: Scheme) -> bool:
    """The lookup kernel reads no zero points, and no codes that span two words."""
    is_symmetric = scheme.is_packed_integer and not scheme.weights.offset
    return is_symmetric and scheme.bits in (2, 4, 8) and not scheme.inputs


def needs_humming_flag(schemes: Iterable[Scheme]) -> bool:
    return any(needs_humming(scheme) and scheme.bits == 4 for scheme in schemes)


def list_requirements(schemes: Collection[Scheme], has_packed_embedding: bool) -> list[str]:
    requirements = []
    if labels := ", ".join(sorted({_get_label(s) for s in schemes if needs_humming(s)})):
        requirements.append(
            f"For {labels}, the server needs vLLM's Humming kernels, as in {VLLM_VERSION}, and an "
            "NVIDIA GPU since Turing. SGLang and CPUs lack them: menobit quantize --kernels "
            f"{MARLIN} writes for SGLang too, and --kernels {PORTABLE} for both."
        )
    if needs_humming_flag(schemes):
        requirements.append(f"Without {HUMMING_FLAG}, vLLM runs W4A8 layers as W4A16.")
    if any(map(needs_hopper, schemes)):
        requirements.append("For W4A8 with FP8 activations, the server needs vLLM on a Hopper GPU.")
    if has_packed_embedding:
        requirements.append(
            f"For a packed embedding, the server needs vLLM's Triton kernel, as in {VLLM_VERSION}, "
            "and a GPU. transformers cannot load it."
        )
    return requirements


def _get_label(scheme: Scheme) -> str:
    suffix = " with zero points" if scheme.bits == 8 else ""
    return f"W{scheme.bits}A{8 if scheme.inputs else 16}{suffix}"
