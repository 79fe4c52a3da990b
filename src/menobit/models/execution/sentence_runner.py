"""Running a sentence-transformers model with that library's own preprocessing and modules."""

import copy
from typing import Any

from sentence_transformers.base.modules import Transformer
from sentence_transformers.util.misc import import_module_class
from torch import Tensor, nn

from menobit.models.execution.task_runner import (
    MAX_SAMPLE_TOKENS,
    ClassLogits,
    Features,
    TaskRunner,
)
from menobit.models.loading.error_translation import translate_errors
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.sentence_modules import SentenceModules
from menobit.models.loading.task_detection import TaskKind

_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class SentenceRunner(TaskRunner):
    takes_chats = False  # the library applies any template

    def __init__(self, source: PretrainedModelReader, modules: SentenceModules) -> None:
        super().__init__(source)

        class MetaTransformer(Transformer):
            def _load_config(self, *_: Any, **__: Any) -> Any:
                return source.config, False

            def _load_model(self, *_: Any, **__: Any) -> Any:
                return source.build_model()

        with translate_errors("modules", source.name):
            self._transformer = MetaTransformer.load(str(modules.metadata_directory), **_OPTIONS)
        self.later_modules = load_later_modules(source.name, modules)
        self._transformer.max_seq_length = min(
            self._transformer.max_seq_length or MAX_SAMPLE_TOKENS, self._max_length
        )
        tokenizer = self._transformer.tokenizer  # the library asks for one, even to pad nothing
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self._modules = modules

    def encode_text(self, *texts: str, is_chat: bool = False) -> Features:
        """An embedder's samples take turns among its prompts, by their length."""
        prompts = [self._modules.default_prompt]
        if self.kind == TaskKind.EMBEDDING:
            prompts = [*dict.fromkeys([*prompts, *self._modules.prompts.values()])]
        prompt = prompts[len(texts[0]) % len(prompts)]
        inputs: Any = [texts if texts[1:] else texts[0]]
        return dict(self._transformer.preprocess(inputs, prompt=prompt or None))

    def run_model(self, model: Any, **features: Any) -> ClassLogits | Tensor:
        transformer = copy.copy(self._transformer)  # suspended passes may run different models
        transformer._modules = {"model": model}
        features = transformer(features)
        outputs = self.later_modules.to(features["input_ids"].device)(features)
        if self.kind != TaskKind.EMBEDDING:
            return self._interpret_logits(outputs["scores"])
        embeddings: Tensor = outputs.get("sentence_embedding", outputs["token_embeddings"])
        return embeddings


def load_later_modules(model_name: str, modules: SentenceModules) -> nn.Sequential:
    loaded = nn.Sequential()
    with translate_errors("modules", model_name):
        for class_path, subdirectory in modules.later_modules:
            module_class: Any = import_module_class(class_path)
            module = module_class.load(str(modules.directory), subdirectory, **_OPTIONS)
            # In evaluation mode, SPLADE's pooling works in place, and so has no gradient.
            loaded.append(module.train(module_class.__name__ == "SpladePooling"))
    return loaded.float().requires_grad_(False)
