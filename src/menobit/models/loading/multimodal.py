"""A multimodal model, and the language model inside it."""

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from menobit.models.loading.meta_model import build_meta_model


class MultimodalModel:
    """The structure of a multimodal model, derived from its config without any weights."""

    def __init__(self, config: PreTrainedConfig, trust_remote_code: bool) -> None:
        self.config, self._trust_remote_code = config, trust_remote_code
        if config.is_encoder_decoder:
            raise ValueError("is_encoder_decoder=True, so it is not a causal language model")
        model = self.build_model()
        self.architecture = type(model).__name__
        self._prefixes = prefixes = _get_language_prefixes(model)
        shapes = {name: tuple(t.shape) for name, t in model.state_dict(keep_vars=True).items()}
        # The tensors outside the language model, which are copied to the output unchanged.
        self.passthrough_shapes = {n: s for n, s in shapes.items() if not n.startswith(prefixes)}
        # The multimodal model's weight tying may differ from that of its text config.
        text_config, head = config.get_text_config(), model.get_output_embeddings()
        text_config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
        text_config.dtype = text_config.dtype or config.dtype
        self._renames: dict[str, str] = {}  # the standalone causal model's prefixes, to `prefixes`
        if type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            standalone = build_meta_model(text_config, trust_remote_code)
            self._renames = dict(zip(_get_language_prefixes(standalone), prefixes, strict=True))
            renamed = {self.get_full_name(n): t.shape for n, t in standalone.state_dict().items()}
            if renamed != {n: shape for n, shape in shapes.items() if n.startswith(prefixes)}:
                self._renames = {}

    def build_model(self) -> PreTrainedModel:
        """Build the full model on the meta device, with fused experts."""
        is_known = type(self.config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
        auto_class = AutoModelForMultimodalLM if is_known else AutoModelForCausalLM
        return build_meta_model(self.config, self._trust_remote_code, auto_class)

    def build_language_model(self) -> PreTrainedModel:
        """Build the text config's causal model or, if there is none, the pruned full model."""
        if self._renames:
            return build_meta_model(self.config.get_text_config(), self._trust_remote_code)
        self._prune_to_language_model(model := self.build_model(), "")
        return model

    def get_full_name(self, name: str) -> str:
        """Return the full model's name for a parameter or module of the language model."""
        for prefix, full_prefix in self._renames.items():
            if f"{name}.".startswith(prefix):
                return (full_prefix + f"{name}.".removeprefix(prefix)).removesuffix(".")
        return name

    def _prune_to_language_model(self, module: nn.Module, prefix: str) -> None:
        for name in [*module._modules, *module._parameters, *module._buffers]:
            path = f"{prefix}{name}."
            if not any(kept.startswith(path) for kept in self._prefixes):
                setattr(module, name, None)
            elif path not in self._prefixes:
                self._prune_to_language_model(getattr(module, name), path)


def _get_language_prefixes(model: PreTrainedModel) -> tuple[str, str]:
    """Return the prefixes of the innermost model that holds the embedding, and of the LM head."""
    paths = {module: f"{name}." for name, module in model.named_modules()}
    submodels = (path for module, path in paths.items() if isinstance(module, PreTrainedModel))
    enclosing = filter(paths[model.get_input_embeddings()].startswith, submodels)
    return max(enclosing, key=len), paths[model.get_output_embeddings()]
