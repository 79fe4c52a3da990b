"""Chooses where a model's GGUF layout comes from: built-in rules, the converter or a template."""

from pathlib import Path

from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converted_target import ConvertedTarget
from menobit.targets.gguf.converter.checkout import DownloadError
from menobit.targets.gguf.converter.conversion import ConversionError, convert_model
from menobit.targets.gguf.families import UnsupportedTokenizerError, is_built_in
from menobit.targets.gguf.projector import Projector
from menobit.targets.gguf.target import GgufTarget
from menobit.targets.gguf.task_target import TaskGgufTarget
from menobit.targets.gguf.template import TemplateTarget
from menobit.targets.settings import LayoutOptions, Settings


def create_gguf_target(
    target_class: type[GgufTarget],
    source: PretrainedModelReader,
    settings: Settings | None,
    options: LayoutOptions,
) -> GgufTarget:
    if not source.task.is_generation:
        if options.template or target_class is not GgufTarget:
            option = "--template" if options.template else f"--for {target_class.runtime}"
            raise MenobitError(f"{option} applies only to a causal language model.")
        return TaskGgufTarget(source, settings, options.llama_cpp)
    if options.template:
        target: GgufTarget = TemplateTarget(source, settings, options.template)
    elif target_class is not GgufTarget:
        target = target_class(source, settings)
    elif is_built_in(source):
        target = _create_built_in_target(source, settings, options.llama_cpp)
    else:
        target = ConvertedTarget(source, settings, options.llama_cpp)
    if source.multimodal and source.multimodal.passthrough_shapes:
        if source.is_downloaded:
            source.fetch_weights()  # a fault of the language model is an error
        try:
            target.projector = Projector(source, options.llama_cpp)
        except MenobitError as error:
            target.notes.append(f"The output takes only text, since it has no projector. {error}")
    return target


def _create_built_in_target(
    source: PretrainedModelReader, settings: Settings | None, llama_cpp: Path | None
) -> GgufTarget:
    """The converter knows many more tokenizers, by a hash of their ids on a sample text."""
    try:
        return GgufTarget(source, settings)
    except UnsupportedTokenizerError as error:
        try:
            is_recognized = convert_model(source, llama_cpp).is_tokenizer_recognized
        except (ConversionError, DownloadError) as failure:
            raise MenobitError(f"{error} {failure}") from failure
        if not is_recognized:
            raise
    return ConvertedTarget(source, settings, llama_cpp)
