"""A model's task, from its `architectures` or its sentence-transformers modules."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import transformers
from transformers import PreTrainedConfig

from menobit.errors import MenobitError
from menobit.models.loading.adapter import Adapter
from menobit.models.loading.files import CONFIG_FILE
from menobit.models.loading.sentence_modules import SentenceModules
from menobit.models.loading.task_heads import create_head_error, is_generative_class


class TaskKind(StrEnum):
    """The values are stored in reports."""

    GENERATION = "text generation"
    EMBEDDING = "embedding"
    SCORING = "scoring"  # rerankers, reward models and other regressors
    CLASSIFICATION = "classification"
    TOKEN_PREDICTION = "token prediction"  # masked language models, CTC and encoder-decoders


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    auto_class_name: str

    @property
    def is_generation(self) -> bool:
        """Whether the model is a causal language model, which runs one block at a time."""
        return self.kind == TaskKind.GENERATION

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.auto_class_name)


TEXT_GENERATION = Task(TaskKind.GENERATION, "AutoModelForCausalLM")
SEQUENCE_CLASSIFICATION = Task(TaskKind.CLASSIFICATION, "AutoModelForSequenceClassification")
TOKEN_CLASSIFICATION = Task(TaskKind.CLASSIFICATION, "AutoModelForTokenClassification")
QUESTION_ANSWERING = Task(TaskKind.CLASSIFICATION, "AutoModelForQuestionAnswering")
MASKED_LM = Task(TaskKind.TOKEN_PREDICTION, "AutoModelForMaskedLM")
FEATURE_EXTRACTION = Task(TaskKind.EMBEDDING, "AutoModel")
_TEXT_ENCODING = Task(TaskKind.EMBEDDING, "AutoModelForTextEncoding")
_HEAD_TASKS = (
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    QUESTION_ANSWERING,
    MASKED_LM,
    Task(TaskKind.CLASSIFICATION, "AutoModelForImageClassification"),
    Task(TaskKind.CLASSIFICATION, "AutoModelForAudioClassification"),
    Task(TaskKind.TOKEN_PREDICTION, "AutoModelForCTC"),
)
_ENCODER_DECODER_TASKS = [
    Task(TaskKind.TOKEN_PREDICTION, f"AutoModelFor{name}")
    for name in ("SpeechSeq2Seq", "Seq2SeqLM", "ImageTextToText")
]
# By the `transformer_task` of sentence-transformers.
_SENTENCE_AUTO_CLASSES = {
    "sequence-classification": SEQUENCE_CLASSIFICATION.auto_class_name,
    "text-generation": TEXT_GENERATION.auto_class_name,
    "fill-mask": MASKED_LM.auto_class_name,
}
# By the `task_type` of a PEFT adapter, which may add a head to its base model.
_ADAPTER_TASKS = {
    "SEQ_CLS": SEQUENCE_CLASSIFICATION,
    "TOKEN_CLS": TOKEN_CLASSIFICATION,
    "QUESTION_ANS": QUESTION_ANSWERING,
    "FEATURE_EXTRACTION": FEATURE_EXTRACTION,
}


def apply_adapter_task(config: PreTrainedConfig, adapter: Adapter) -> None:
    """Give the base model's `config` the class and the labels that `adapter` was trained with."""
    if task := _ADAPTER_TASKS.get(adapter.task_type or ""):
        config.architectures = _list_class_names(task, config)[:1] or [adapter.task_type]
    elif adapter.base_class and not adapter.task_type:
        config.architectures = [adapter.base_class]
    # The last layer of a head has the fewest rows, one for each label.
    row_counts = [tensor.shape[0] for tensor in adapter.get_head_tensors().values()]
    if row_counts and (not config.architectures or is_generative_class(config.architectures[0])):
        raise create_head_error("The adapter", min(adapter.get_head_tensors()))
    if row_counts and min(row_counts) != config.num_labels:
        config.num_labels = min(row_counts)


def detect_task(model_name: str, config: PreTrainedConfig, modules: SentenceModules | None) -> Task:
    names = config.architectures or []
    if modules:  # a class of another library may compute anything, whatever its config's type
        is_native = all(hasattr(transformers, name) for name in names)
        task = _get_sentence_task(config, modules) if is_native else None
    else:
        task = _get_declared_task(config)
    if task is None:
        raise MenobitError(
            f"{model_name} has architectures={names} in {CONFIG_FILE}, and menobit knows no loss "
            "for that class. Load it yourself, and pass the module and some batches to "
            "menobit.quantize."
        )
    # Code that brings its own config is what transformers has ported, if it knows the type. Other
    # code changes an existing model, as by making its attention bidirectional.
    auto_map = getattr(config, "auto_map", {})
    if not task.is_generation and task.auto_class_name in auto_map and "AutoConfig" not in auto_map:
        raise MenobitError(
            f"{model_name} replaces transformers' class by its own, "
            f"{auto_map[task.auto_class_name]}, which an output would lose. Load it yourself, and "
            "pass it to menobit.quantize."
        )
    if task.kind == TaskKind.CLASSIFICATION and _is_regressor(config):
        is_per_token = task in (QUESTION_ANSWERING, TOKEN_CLASSIFICATION)
        return task if is_per_token else Task(TaskKind.SCORING, task.auto_class_name)
    return task


def _get_declared_task(config: PreTrainedConfig) -> Task | None:
    """Return the task whose auto class builds the class that `architectures` names."""
    names = config.architectures or [""]
    # ChatGLMModel, for example, is a causal language model defined by remote code.
    remote_class = getattr(config, "auto_map", {}).get("AutoModelForCausalLM", "").split(".")[-1]
    is_generative = any(name in ("", remote_class) or is_generative_class(name) for name in names)
    if not names[0] and _list_class_names(MASKED_LM, config) and not config.is_encoder_decoder:
        return TEXT_GENERATION if getattr(config, "is_decoder", False) else FEATURE_EXTRACTION
    is_older_name = is_generative and not hasattr(transformers, names[0])  # as T5WithLMHeadModel
    for task in _ENCODER_DECODER_TASKS if config.is_encoder_decoder else ():
        if (built := _list_class_names(task, config)) and (is_older_name or names[0] in built):
            return task
    if is_generative:
        return TEXT_GENERATION
    tasks = (*_HEAD_TASKS, _get_encoder_task(config))
    return next((task for task in tasks if names[0] in _list_class_names(task, config)), None)


def _get_sentence_task(config: PreTrainedConfig, modules: SentenceModules) -> Task:
    """sentence-transformers selects the class by its own setting, and not by `architectures`."""
    auto_class_name = _SENTENCE_AUTO_CLASSES.get(modules.transformer_task)
    auto_class_name = auto_class_name or _get_encoder_task(config).auto_class_name
    if auto_class_name == SEQUENCE_CLASSIFICATION.auto_class_name and not _is_regressor(config):
        return SEQUENCE_CLASSIFICATION
    is_scorer = modules.model_type == "CrossEncoder"
    return Task(TaskKind.SCORING if is_scorer else TaskKind.EMBEDDING, auto_class_name)


def _get_encoder_task(config: PreTrainedConfig) -> Task:
    is_encoder_only = any(name.endswith("EncoderModel") for name in config.architectures or ())
    return _TEXT_ENCODING if is_encoder_only or config.is_encoder_decoder else FEATURE_EXTRACTION


def _is_regressor(config: PreTrainedConfig) -> bool:
    return bool(config.num_labels == 1 or config.problem_type == "regression")


def _list_class_names(task: Task, config: PreTrainedConfig) -> list[str]:
    """Return the classes that the task's auto class may build from `config`."""
    mapping = task.auto_class._model_mapping
    classes = mapping[type(config)] if type(config) in mapping else ()
    return [each.__name__ for each in (classes if isinstance(classes, tuple) else [classes])]
