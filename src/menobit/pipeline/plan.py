"""Planning a run: every decision and check that precedes reading the model's weights."""

import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from menobit.calibration.candidate_formats import Substitution, resolve_candidate_formats
from menobit.calibration.config import CalibrationConfig, get_preset
from menobit.data.dataset import CalibrationDataset
from menobit.data.sources import Columns, TextInput, list_source_files, parse_text_sources
from menobit.data.task_dataset import TaskDataset, parse_task_sources, select_task_data
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.infra.devices import parse_device
from menobit.infra.memory import get_available_memory
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.inspection.memory import parse_context
from menobit.models.execution.task_runner import TaskRunner, create_task_runner
from menobit.models.loading.expert_usage import compute_active_fraction
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import NOTICE
from menobit.paths import expand_path, get_free_disk_bytes
from menobit.pipeline.budget import BudgetPlanner
from menobit.pipeline.calibration_text import parse_calibration_length, select_calibration_text
from menobit.pipeline.estimates import BlockwiseWorkload, Estimates
from menobit.pipeline.output import Destination, DirectoryDestination, FileDestination
from menobit.pipeline.provenance import RunSettings
from menobit.pipeline.recipe import CUSTOM, ORIGINAL, ROTATED, Recipe, read_recipe
from menobit.pipeline.task_estimates import TaskWorkload, select_token_count
from menobit.sizes import check_single_goal, format_bytes, parse_size, parse_size_or_preset
from menobit.targets.base import Target
from menobit.targets.registry import get_target_class
from menobit.targets.settings import LayoutOptions, Settings


@dataclass(frozen=True, kw_only=True)
class Plan[Encoder = Any, Dataset = Any]:
    source: PretrainedModelReader
    target: Target
    encoder: Encoder
    destination: Destination
    candidate_formats: dict[str, list[Format]]  # for each matrix, in ascending size
    substitutions: list[Substitution]
    goal: str
    budget: int | None
    max_kl: float | None  # the goal of a search, if there is no `budget`
    kl_limit: float | None  # the `max_kl` option, which the result is checked against
    settings: RunSettings
    config: CalibrationConfig
    data_sources: list[Any]  # `calibration`, parsed
    dataset: Dataset
    recipe: Recipe  # without `formats`, which the run allocates
    device: torch.device
    notes: list[str]
    memory: int  # the limit for this process, in bytes
    work_dir: Path
    keep_work_dir: bool
    process_group: ProcessGroup

    def __repr__(self) -> str:
        return f"<Plan: {self.source.name} to {self.destination.path}, {self.goal}>"

    @property
    def is_drop_in(self) -> bool:
        return not (self.recipe.reparameterize or self.source.is_reparameterized)

    @property
    def planner(self) -> BudgetPlanner:
        return BudgetPlanner(self.target, self.candidate_formats)

    @property
    def smallest_bytes(self) -> int:
        return self.planner.count_bytes(0)

    @property
    def requirements(self) -> list[str]:
        """What the runtime needs in order to run any of the candidate formats."""
        candidates = self.candidate_formats
        return self.target.list_requirements((n, f) for n in candidates for f in candidates[n])

    @cached_property
    def estimates(self: Plan) -> Estimates:
        size = self.planner.estimate_bytes(self.budget)
        workload_class = BlockwiseWorkload if self.source.task.is_generation else TaskWorkload
        return workload_class(self).compute_estimates(size)


type BlockwisePlan = Plan[TextEncoder, CalibrationDataset]  # for a causal language model
type TaskPlan = Plan[TaskRunner, TaskDataset]  # for any other model


def plan(
    model: str | Path,
    output: str | Path,
    *,
    size: int | str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    format: str | None = None,
    fit: int | str | None = None,
    context: int | str | None = None,
    runtime: str | None = None,
    activations: str | None = None,
    kv_cache: str | None = None,
    tensor_parallel: int | None = None,
    kernels: str | None = None,
    arithmetic: str | None = None,
    overrides: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    recipe: str | Path | None = None,
    effort: str | None = None,
    calibration: TextInput | None = None,
    calibration_length: int | str | None = None,
    column: Columns = None,
    reparameterize: bool | None = None,
    keep_stream: bool = False,
    seed: int | None = None,
    device: str | torch.device | None = None,
    memory: int | str | None = None,
    work_dir: str | Path | None = None,
    distributed: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    template: str | Path | None = None,
    llama_cpp: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Plan:
    """Plan the quantization of `model`, a hub name or directory, into a file or directory.

    The options are those of `menobit quantize`, with `runtime` for `--for` and `overrides` for
    `--set`. `calibration` also takes strings, chats or a `datasets.Dataset`. Pass the result to
    `menobit.run`. If `distributed`, each process that `torchrun` started must do the same.
    """
    # Parse the options. A replayed recipe supplies their defaults.
    _check_goal(output, context, size=size, bits=bits, format=format, fit=fit)
    check_single_goal(max_kl=max_kl)
    parsed_size = None if size is None else parse_size_or_preset(size)
    recipe_path = expand_path(recipe) if recipe else None
    replayed = read_recipe(recipe_path) if recipe_path else Recipe()
    target_class = get_target_class(runtime or replayed.runtime, expand_path(output))
    layout_options = LayoutOptions.from_paths(template, llama_cpp)
    create_target, template_paths = target_class.bind_layout(layout_options)
    settings = _merge_settings(
        replayed,
        target_class.runtime,
        activations=activations,
        kv_cache=kv_cache,
        tensor_parallel=tensor_parallel,
        kernels=kernels,
        arithmetic=arithmetic,
        reparameterize=replayed.reparameterize if reparameterize is None else bool(reparameterize),
    )
    destination_class = DirectoryDestination if target_class.writes_directory else FileDestination
    destination = destination_class(expand_path(output), overwrite, recipe_path)
    config = get_preset(effort or replayed.effort, target_class.has_brief_calibration)
    seed = operator.index(replayed.seed if seed is None else seed)
    if not 0 <= seed < 2**63:
        raise MenobitError(f"The seed must be from 0 to 2⁶³ − 1, not {seed}.")
    if not revision and replayed.model == str(model) and not expand_path(model).is_dir():
        revision = replayed.revision or None
    process_group = ProcessGroup.from_environment() if distributed else SINGLE_PROCESS
    device = parse_device(device, process_group)
    local_size = process_group.local_size
    limit = get_available_memory(device, local_size) if memory is None else parse_size(memory)
    work_path = destination.get_work_directory(None if work_dir is None else expand_path(work_dir))

    # Open the model, and list each matrix's candidate formats.
    source = PretrainedModelReader(model, revision, trust_remote_code)
    if calibration_length is None:
        calibration_length = replayed.calibration_length or None
    encoder: Any
    if source.task.is_generation:
        encoder = TextEncoder.from_source(source)
        length = parse_calibration_length(calibration_length, source, encoder.sequence_length)
        data_sources = parse_text_sources(calibration, "--calibration", column)
    else:
        _check_task_options(source, fit, calibration_length, process_group)
        encoder, length = create_task_runner(source), 0
        data_sources = parse_task_sources(encoder, calibration, "--calibration", column, False)
    input_paths = [*source.files, *list_source_files(data_sources), *filter(None, [recipe_path])]
    destination.check_no_input_replaced([*input_paths, *template_paths])
    overrides = [*(overrides.items() if isinstance(overrides, Mapping) else overrides)]
    target = create_target(source, settings)
    target = target.adapt_to_overrides([*replayed.formats.items(), *overrides])
    source = target.source
    all_overrides = [*replayed.list_formats(source.aliases), *overrides]
    target.record_provenance(_get_provenance(source, config.name, seed, bool(data_sources), length))
    if target.projector:
        destination = destination.with_projector(destination.path.name)
        destination.check_no_input_replaced([*input_paths, *template_paths])
    candidates, substitutions = resolve_candidate_formats(target, format, all_overrides)
    is_recipe_complete = replayed.formats.keys() >= candidates.keys()
    if format and is_recipe_complete:
        raise MenobitError(f"--format would change nothing: {recipe} gives every matrix a format.")

    # Resolve the budget.
    planner, notes = BudgetPlanner(target, candidates), list[str]()
    budget = target.select_preset(parsed_size) if isinstance(parsed_size, str) else parsed_size
    if bits is not None:
        budget = math.floor(bits * target.parameter_count / 8)
    if fit is not None:
        budget, notes = planner.fit_memory(parse_size(fit), context)
    if budget is not None and not all_overrides:
        notes += target.suggest_savings()
    budget, goal = planner.resolve_goal(budget, max_kl)
    searched_kl = max_kl if budget is None else None
    if max_kl is not None and searched_kl is None:
        goal += f", checked against a KL of {max_kl:g}"
    destination.check_disk_space(planner.estimate_bytes(budget, 0) + target.projector_bytes)
    notes += _list_format_notes(planner, budget)
    notes += _iterate_recipe_notes(replayed, settings, bool(data_sources), reparameterize)

    # Select the calibration data and the residual rotation.
    dataset: Any
    config = config.scale_to_width(width := source.hidden_size or 1)
    if source.task.is_generation:
        config = config.grow_tokens(width, compute_active_fraction(source), device.type)
        dataset, config, text_notes = select_calibration_text(
            encoder, data_sources, config, length, process_group.size
        )
        notes += text_notes
    else:
        dataset = select_task_data(encoder, data_sources, select_token_count(encoder, config))
    should_rotate = config.rotate_residual and planner.is_rotation_useful(budget, searched_kl)
    if replayed.stream:
        should_rotate = replayed.stream == ROTATED
    should_rotate = should_rotate and target.can_rotate_residual and not keep_stream
    run_settings = RunSettings(
        **asdict(target.settings),
        size=parsed_size,
        bits=None if bits is None else float(bits),
        fit=None if fit is None else parse_size(fit),
        context=None if context is None else parse_context(context),
        format=format,
        runtime=target.runtime,
        effort=config.name,
        seed=seed,
        overrides=overrides if is_recipe_complete else all_overrides,
        keep_stream=bool(keep_stream),
        trust_remote_code=bool(trust_remote_code),
        device=device.type,
        calibration=bool(data_sources),
        calibration_length=length or None,
        column=bool(column),
        recipe=recipe_path is not None,
        template=template is not None,
        llama_cpp=llama_cpp is not None,
    )
    new_plan = Plan(
        source=source,
        target=target,
        encoder=encoder,
        destination=destination,
        candidate_formats=candidates,
        substitutions=substitutions,
        goal=goal,
        budget=budget,
        max_kl=searched_kl,
        kl_limit=None if max_kl is None else float(max_kl),
        settings=run_settings,
        config=config,
        data_sources=data_sources,
        dataset=dataset,
        recipe=_create_recipe(target, config.name, seed, should_rotate, bool(data_sources), length),
        device=device,
        notes=notes,
        memory=limit,
        work_dir=work_path,
        keep_work_dir=work_dir is not None,
        process_group=process_group,
    )
    _check_resources(new_plan, is_memory_explicit=memory is not None)
    return new_plan


def plan_sizes(
    model: str | Path, output: str | Path, sizes: int | str | Iterable[int | str], **options: Any
) -> list[Plan]:
    """Return a plan for each size, substituted for `{size}` in `output`, for `menobit.run_all`."""
    sizes = [sizes] if isinstance(sizes, int | str) else sizes
    labels = {parse_size_or_preset(size): re.sub(r"[\s,]", "", str(size)) for size in sizes}
    if len(labels) > 1 and "{size}" not in str(output):
        raise MenobitError(
            "With several sizes, the output needs {size} in its name, as in model-{size}.gguf."
        )
    plans = []
    for size, label in labels.items():
        plans.append(plan(model, str(output).replace("{size}", label), size=size, **options))
        settings = replace(plans[-1].settings, column=plans[0].settings.column)
        plans[-1] = replace(plans[-1], settings=settings)
        # Parsed sources keep their sample, so the text is read once for all sizes.
        options |= {"calibration": plans[0].data_sources or None, "column": None}
    shared_name = re.sub(r"[-_.]?\{size\}", "", Path(output).name)  # the sizes share a projector
    return [
        replace(each, destination=each.destination.with_projector(shared_name))
        if each.target.projector
        else each
        for each in plans
    ]


def _check_goal(output: str | Path, context: int | str | None, **goals: object) -> None:
    check_single_goal(**goals)
    if context is not None and goals["fit"] is None:
        raise MenobitError("--context sizes the KV cache for --fit, so it needs --fit.")
    if "{size}" in str(output):
        raise MenobitError(f"The output {output} has {{size}} in it, which only --size fills.")


def _check_task_options(
    source: PretrainedModelReader, fit: object, length: object, process_group: ProcessGroup
) -> None:
    is_given = {
        "--calibration-length": length is not None,
        "--fit": fit is not None,
        "torchrun": process_group.size > 1,
    }
    if option := next(filter(is_given.get, is_given), None):
        raise MenobitError(
            f"{option} applies only to a causal language model, and {source.name} is for "
            f"{source.task.kind}."
        )


def _merge_settings(replayed: Recipe, runtime: str, **options: str | int | None) -> Settings:
    """Override the recipe's settings, if they are for `runtime`, with the `options` not None."""
    recipe = replayed if replayed.runtime.strip().lower() in ("", runtime) else Recipe()
    settings = {field.name: getattr(recipe, field.name) for field in fields(Settings)}
    settings |= {name: value for name, value in options.items() if value is not None}
    for name, value in settings.items():
        if isinstance(value, str):
            settings[name] = "" if (text := value.strip().lower()) == "none" else text
    return Settings(**settings)


def _list_format_notes(planner: BudgetPlanner, budget: int | None) -> list[str]:
    target, candidates = planner.target, planner.candidate_formats
    fixed = {name: formats[0] for name, formats in candidates.items() if len(formats) == 1}
    notes = [*target.source.notes, *target.notes, *target.get_warnings(fixed)]
    if target.source.card.is_unavailable:
        notes.append(
            "The source's card was not downloaded, so the output will not name its licence."
        )
    if len(fixed) < len(candidates) and (budget or 0) > (size := planner.count_bytes(16)):
        notes.append(f"The model takes only {format_bytes(size)} at 16 bits a weight.")
    return notes


def _iterate_recipe_notes(
    replayed: Recipe, settings: Settings, has_user_text: bool, reparameterize: bool | None
) -> Iterator[str]:
    if replayed.calibration and not has_user_text:
        yield "The recipe was made with --calibration, which was not given."
    if settings.reparameterize:
        yield NOTICE
    elif replayed.stream == ROTATED and reparameterize is None:
        yield "The recipe rotates the residual stream, which needs --reparameterize."


def _get_provenance(
    source: PretrainedModelReader, effort: str, seed: int, has_user_text: bool, length: int
) -> dict[str, str]:
    provenance = {"version": version("menobit"), "effort": effort, "seed": str(seed)}
    provenance["calibration"] = CUSTOM if has_user_text else "built-in"
    provenance |= {"calibration_length": str(length)} if length else {}
    return provenance | ({"source_revision": source.revision} if source.revision else {})


def _create_recipe(
    target: Target, effort: str, seed: int, is_rotated: bool, has_user_text: bool, length: int
) -> Recipe:
    source = target.source
    return Recipe(
        model=source.hub_name or source.directory.resolve().name,
        revision=source.revision or "",
        runtime=target.runtime,
        **asdict(target.settings),
        effort=effort,
        seed=seed,
        stream=ROTATED if is_rotated else ORIGINAL,
        calibration=CUSTOM if has_user_text else "",
        calibration_length=length,
    )


def _check_resources(plan: Plan, is_memory_explicit: bool) -> None:
    """Refuse too little --memory, and add a note for too little free memory or disk."""
    is_blockwise = plan.source.task.is_generation
    if plan.memory < (minimum := plan.estimates.least_memory_bytes):
        method = "One block at a time" if is_blockwise else "Since it is loaded whole"
        message = f"{method}, this model needs about {format_bytes(minimum)} of memory"
        limit = format_bytes(plan.memory)
        if is_memory_explicit:
            raise MenobitError(f"{message} ({minimum:,} bytes), and --memory is {limit}.")
        plan.notes.append(f"{message}, and only {limit} is free.")
    if (disk_bytes := plan.estimates.disk_bytes) > (free := get_free_disk_bytes(plan.work_dir)):
        # This is not an error, since an interrupted run may already occupy part of that space.
        plan.notes.append(
            f"The output and work directory take up to {format_bytes(disk_bytes)}, and the disk of "
            f"{plan.work_dir} has {format_bytes(free)} free. --work-dir can name another."
        )
