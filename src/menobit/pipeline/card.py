"""The model card that is published with an output."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from menobit.evaluation.terms import get_task_terms
from menobit.formats import Format
from menobit.models.loading.reparameterization import NOTICE
from menobit.pipeline.plan import Plan
from menobit.pipeline.recipe import ROTATED, Recipe
from menobit.pipeline.result import Result
from menobit.targets.base import Output

_DROP_IN = "a drop-in for the original, whose adapters, drafts and control vectors fit it"


def render_model_card(
    plan: Plan,
    recipe: Recipe,
    formats: Mapping[str, Format],
    result: Result,
    all_results: Sequence[Result],
) -> str:
    """`all_results` are the outputs of this model in the run, including `result`."""
    path, card = Path(result.path.name), plan.source.card
    format_counts = Counter(recipe.formats.values()).most_common()
    calibration = "the publisher's own data" if recipe.calibration else plan.dataset.description
    details = {
        "Original": _quote_code(recipe.model),
        "Revision": recipe.revision and _quote_code(recipe.revision),
        "Runtime": recipe.runtime,
        "Weights": f"{result.bytes:,} bytes, {result.bits_per_weight:.2f} bits per parameter",
        "Matrices": ", ".join(f"{count} {_quote_code(name)}" for name, count in format_counts),
        "Activations": recipe.activations and _quote_code(recipe.activations),
        "KV cache": recipe.kv_cache and _quote_code(recipe.kv_cache),
        "Arithmetic": recipe.arithmetic,
        "Compatibility": _DROP_IN if plan.is_drop_in else NOTICE,
        "Residual stream": ROTATED if recipe.stream == ROTATED else "",
        "Effort": f"{recipe.effort}, with seed {recipe.seed}",
        "Calibration": calibration,
        "Calibration length": recipe.calibration_length and f"{recipe.calibration_length:,} tokens",
    }
    projector = plan.destination.projector_path
    output = Output(path, formats.values(), projector and Path(projector.name))
    instructions = plan.target.list_instructions(output)
    license_suffix = f": {_quote_code(name)}" if (name := card.license_name or card.license) else ""
    lines = [
        f"---\n{_render_front_matter(plan)}---\n",
        f"# {_quote_code(recipe.model)}, quantized\n",
        f"Made with menobit. The original's licence applies{license_suffix}.",
        *_render_size_table(all_results),
        "\n## Usage",
        *(f"\n{requirement}" for requirement in plan.target.list_requirements(formats.items())),
        *(f"\n{label}:\n\n{_quote_block(code)}" for label, code in instructions.items()),
        "\n## Recipe\n",
        *(f"- **{label}:** {value}" for label, value in details.items() if value),
        f"\n{_quote_code(result.recipe_path.name)} gives each matrix's format, and "
        "`menobit quantize --recipe` replays it.",
        "\n## Measured loss\n",
        "This model was reloaded and scored against the original on held-out data.",
        f"{get_task_terms(result.task).kl_explanation}\n",
        *_render_table(*result.tabulate_scores()),
    ]
    if rows := result.tabulate_behavior():
        lines += ["", *_render_table(["Metric", "Value"], *rows)]
    return "\n".join(lines) + "\n"


def _render_front_matter(plan: Plan) -> str:
    card, hub_name = plan.source.card, plan.source.hub_name
    library = plan.target.hub_library
    format_tags = filter(None, [plan.target.file_suffix.removeprefix("."), library])
    settings = {
        "license": card.license,
        "license_name": card.license_name,
        "license_link": card.license_link,
        "language": [*card.languages],
        "library_name": library,
        "pipeline_tag": card.pipeline_tag,
        "base_model": hub_name,
        "base_model_relation": hub_name and "quantized",
        "tags": [*dict.fromkeys(["menobit", *format_tags, *card.tags])],
    }
    present = {key: value for key, value in settings.items() if value}
    # Double quotes keep each value on one line, so that none can end the front matter.
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in present.items())


def _render_size_table(results: Sequence[Result]) -> list[str]:
    if len(results) < 2:
        return []
    domains = [*results[0].domains]
    rows = [["Output", "Bytes", "Bits per weight", "KL", *(f"KL, {name}" for name in domains)]]
    for result in sorted(results, key=lambda result: result.bytes):
        name = _quote_code(result.path.name).replace("|", r"\|")
        losses = (f"{score.kl:.4f}" for score in (result.score, *result.domains.values()))
        rows.append([name, f"{result.bytes:,}", f"{result.bits_per_weight:.2f}", *losses])
    return ["\n## Sizes\n", *_render_table(*rows)]


def _render_table(headings: list[str], *rows: list[str]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def _quote_code(text: str) -> str:
    """Return `text` as a Markdown code span, so that a user's name cannot inject markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    line = _replace_unprintable(text)
    return f"{fence} {line} {fence}" if len(fence) > 1 else f"`{line}`"


def _quote_block(lines: Sequence[str]) -> str:
    return "\n".join(f"    {_replace_unprintable(line)}" for line in lines)


def _replace_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
