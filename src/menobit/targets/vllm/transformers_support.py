"""Which directories for vLLM also load in transformers and sentence-transformers."""

from collections.abc import Mapping

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.vllm.schemes import Scheme
from menobit.targets.vllm.tensor_parallel import get_experts_module

# transformers initializes these families through each layer's `weight`, which packed layers lack.
_NEVER_PACKED = ("falcon", "gpt_bigcode", "modernbert", "modernbert-decoder", "nanochat")


def needs_dequantizing(source: PretrainedModelReader) -> bool:
    """Whether the model is run past transformers' hook that unpacks the weights on a first call.

    sentence-transformers calls `forward` itself, and Whisper's `generate` starts at the encoder.
    """
    return not source.task.is_generation


def should_dequantize(source: PretrainedModelReader, schemes: Mapping[str, Scheme]) -> bool:
    """Whether to ask transformers to dequantize on loading, which decodes only one scheme."""
    quantized = {scheme for scheme in schemes.values() if scheme.weights.codebook}
    return needs_dequantizing(source) and len(quantized) <= 1


def get_warning(source: PretrainedModelReader, schemes: Mapping[str, Scheme]) -> str | None:
    """`schemes` includes unquantized matrices. A plan omits those that a budget has yet to set."""
    if should_dequantize(source, schemes):
        return None
    if cause := _get_error_cause(source, schemes):
        return f"vLLM loads this output, but transformers raises an error: {cause}."
    if needs_dequantizing(source):
        caller = "`generate`" if source.config.is_encoder_decoder else "sentence-transformers"
        return f"vLLM loads this output, but {caller} raises an error: it reads only one format."
    return None


def _get_error_cause(source: PretrainedModelReader, schemes: Mapping[str, Scheme]) -> str | None:
    family, is_packed = source.config.model_type, any(s.is_packed for s in schemes.values())
    if source.embedding in schemes and schemes[source.embedding].is_packed:
        return "it cannot initialize a packed embedding"
    if is_packed and family in _NEVER_PACKED:
        return f"it cannot initialize a {family} model with packed weights"
    experts = {scheme for name, scheme in schemes.items() if get_experts_module(name)}
    quantized = {scheme for scheme in experts if scheme.weights.codebook}
    if is_packed and quantized != experts:
        return "it does not read unquantized experts beside packed layers"
    if unsupported := [s.weights.name for s in quantized if not s.supports_transformers_experts]:
        return f"it does not read experts in {min(unsupported)}"
    if len(quantized) > 1 and any(scheme.is_packed for scheme in quantized):
        return "it reads the experts of all layers in one format"
    return None
