"""An embedder, a reranker or a classifier as a GGUF file, with its pooling."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType, Keys, PoolingType
from torch import nn

from menobit.inspection.gguf import GgufFile, TensorInfo
from menobit.models.execution.task_runner import create_task_runner
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.task_detection import TaskKind
from menobit.targets.base import Output
from menobit.targets.candidates import MismatchError, check_setting
from menobit.targets.gguf.converted_target import ConvertedTarget
from menobit.targets.gguf.converter.metadata import create_model_entries
from menobit.targets.gguf.converter.tasks import DENSE_TENSORS, check_task, is_wordpiece
from menobit.targets.gguf.families import UnsupportedError
from menobit.targets.gguf.generation import get_added_ids
from menobit.targets.gguf.header import Descriptors, Entries, Metadata, encode_entries
from menobit.targets.gguf.target import FileLayout
from menobit.targets.gguf.writer import ConstantTensor
from menobit.targets.settings import Settings

_POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_SEGMENT_PROBLEM = (
    "gives both texts of a pair the first segment's embedding, which changes the scores"
)


class TaskGgufTarget(ConvertedTarget):
    def __init__(
        self, source: PretrainedModelReader, settings: Settings | None, llama_cpp: Path | None
    ) -> None:
        check_task(source)
        self._runner = create_task_runner(source)
        self._is_embedder = source.task.kind == TaskKind.EMBEDDING
        pair = source.tokenizer("a", "a")
        self._has_segments = not self._is_embedder and any(pair.get("token_type_ids", ()))
        if self._has_segments and self._runner.takes_pairs:
            raise UnsupportedError(f"it {_SEGMENT_PROBLEM}. Try --for torch or vllm")
        self._pooling: PoolingType | None = None if self._is_embedder else PoolingType.RANK
        self._dense_tensors: dict[str, ConstantTensor] = {}
        super().__init__(source, settings, llama_cpp)

    def check_candidate(self, file: GgufFile) -> None:
        """It is scored with the original's pooling. One that names none takes it as an option."""
        pooling = file.get_setting(Keys.LLM.POOLING_TYPE)
        if pooling is not None and self._pooling is not None:
            check_setting("pooling_type", pooling, int(self._pooling))
        if missing := self._dense_tensors.keys() - file.tensors.keys():
            raise MismatchError(f"it lacks {min(missing)}, which follows the original's pooling")

    def get_usage(self, output: Output) -> str:
        is_reranker = self.source.task.kind == TaskKind.SCORING
        flags = "--reranking" if is_reranker else "--embeddings"
        flags += "" if self._is_embedder or is_reranker else " --embd-normalize -1"
        return f"llama-server -m {output.quote_path()} {flags}"

    def list_instructions(self, output: Output) -> dict[str, list[str]]:
        return {"With llama.cpp": [self.get_usage(output)]}

    def _create_layout(self) -> FileLayout:
        return super()._create_layout()._replace(constants=self._dense_tensors)

    def _describe_float_tensors(self) -> Descriptors:
        dense = {name: (c.info.shape, c.info.type) for name, c in self._dense_tensors.items()}
        return super()._describe_float_tensors() | dense

    def is_omitted(self, name: str) -> bool:
        return self._is_embedder and name.startswith("pooler.")

    def _create_entries(self) -> Entries:
        config = self.source.config
        entries, existing = create_model_entries(self.source, self._conversion, self.notes)
        metadata = self._get_special_token_metadata(existing)
        self.notes += self._iterate_input_notes()
        if self._is_embedder:
            metadata |= self._convert_modules()
        else:
            labels = [str(label) for _, label in sorted(config.id2label.items())]
            metadata[Keys.Classifier.OUTPUT_LABELS] = labels
        if self._pooling is not None:
            metadata[Keys.LLM.POOLING_TYPE] = int(self._pooling)
        if getattr(config, "is_causal", True) is False:
            metadata[Keys.Attention.CAUSAL] = False
        return entries | encode_entries(
            {k.format(arch=self.family): v for k, v in metadata.items()}
        )

    def _get_special_token_metadata(self, existing: Any) -> Metadata:
        """Pooling reads the tokens that the tokenizer adds, so llama.cpp must add the same."""
        tokenizer, metadata = self.source.tokenizer, dict[str, Any]()
        if (existing.get(Keys.Tokenizer.MODEL) == "bert") != is_wordpiece(tokenizer):
            raise UnsupportedError(f"its converter would misread a {type(tokenizer).__name__} here")
        keys = (
            (Keys.Tokenizer.ADD_BOS, Keys.Tokenizer.BOS_ID),
            (Keys.Tokenizer.ADD_EOS, Keys.Tokenizer.EOS_ID),
        )
        for ids, (flag_key, id_key) in zip(get_added_ids(tokenizer), keys, strict=True):
            if ids[1:]:
                raise UnsupportedError(f"its tokenizer adds {len(ids)} tokens to an end of a text")
            metadata |= {flag_key: bool(ids)} | ({id_key: ids[0]} if ids else {})
        if tokenizer.sep_token_id is not None:
            metadata[Keys.Tokenizer.SEP_ID] = tokenizer.sep_token_id
        if self.family == "bert":
            metadata[Keys.Tokenizer.TOKEN_TYPE_COUNT] = getattr(
                self.source.config, "type_vocab_size", 1
            )
        return metadata

    def _iterate_input_notes(self) -> Iterator[str]:
        """Name what llama.cpp would not do to an input."""
        modules, tokenizer = self.source.sentence_modules, self.source.tokenizer
        if self._has_segments:
            yield f"Give the file only single texts: llama.cpp {_SEGMENT_PROBLEM}."
        if not (modules and self._is_embedder):
            return
        if names := [name for name, prompt in modules.prompts.items() if prompt]:
            yield f"llama.cpp adds no prompts, so prepend the model's own: {', '.join(names)}."
        [ids] = self._runner.encode_text("TEXT")["input_ids"].tolist()
        if all(ids != tokenizer(p + "TEXT").input_ids for p in ("", *modules.prompts.values())):
            yield (
                "sentence-transformers lowercases each text or wraps it in a template, and "
                f"llama.cpp does not. Pass it TEXT as {tokenizer.decode(ids)!r}."
            )

    def _convert_modules(self) -> Metadata:
        """Return the metadata of the sentence-transformers modules, and keep their tensors."""
        if not (modules := self.source.sentence_modules):
            self.notes.append("The model does not say how to pool, so pass llama.cpp --pooling.")
            return {}
        has_prompts = any(modules.prompts.values())
        later = self._runner.later_modules
        pooling, *layers = [m for m in later if type(m).__name__ != "Normalize"] or [None]
        mode = getattr(pooling, "pooling_mode", None)
        if mode not in _POOLING_TYPES or (
            has_prompts and not getattr(pooling, "include_prompt", True)
        ):
            raise UnsupportedError(
                f"its pooling is {mode!r}, and must be one of {', '.join(_POOLING_TYPES)}, over "
                "every token"
            )
        self._pooling, metadata = _POOLING_TYPES[mode], dict[str, Any]()
        if layers and not (self.family == "gemma-embedding" and _is_bottleneck(layers)):
            raise UnsupportedError(
                f"it would omit the {type(layers[0]).__name__} after the pooling"
            )
        for name, layer in zip(DENSE_TENSORS, layers, strict=False):
            weight = layer.linear.weight.numpy()
            info = TensorInfo(weight.shape, GGMLQuantizationType.F32, 0)
            self._dense_tensors[f"{name}.weight"] = ConstantTensor(info, weight.tobytes())
            metadata[f"{{arch}}.{name}_feat_out"], metadata[f"{{arch}}.{name}_feat_in"] = (
                weight.shape
            )
        return metadata


def _is_bottleneck(layers: list[Any]) -> bool:
    """Return whether these are two plain linear maps that restore the width."""
    is_linear = all(
        isinstance(getattr(layer, "activation_function", None), nn.Identity)
        and not (layer.bias or layer.use_residual)
        for layer in layers
    )
    return is_linear and len(layers) == 2 and layers[0].in_features == layers[1].out_features
