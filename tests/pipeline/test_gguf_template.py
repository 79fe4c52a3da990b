"""End-to-end runs with --template, checked against llama.cpp."""

import pytest
import torch
from jobs import compute_kl, shrink_plan
from templates import IDS, Case
from tiny import compute_llama_cpp_logits

import menobit
from menobit.errors import MenobitError

NORMS = ("input_layernorm.weight", "post_attention_layernorm.weight")


def duplicate_first_norms(state):
    """Use uneven gains, so that scale folding helps. Block 0's are equal, so they are frozen."""
    for block in (0, 1):
        for name in NORMS:
            state[f"model.layers.{block}.{name}"].normal_(0, 0.7).exp_().div_(2)
    state[f"model.layers.0.{NORMS[0]}"].copy_(state[f"model.layers.0.{NORMS[1]}"])


@pytest.mark.parametrize(
    ("model_type", "edit"),
    [("nemotron", duplicate_first_norms), ("qwen2_moe", None), ("mamba", None), ("gpt_neox", None)],
)
def test_output_matches_model_logits(tmp_path, output, model_type, edit):
    case = Case(tmp_path, model_type, edit)
    case.target()
    options = {"template": case.template, "reparameterize": True}
    plan = menobit.plan(case.source.directory, output, format="q8_0", **options)
    menobit.run(shrink_plan(plan))
    assert output.stat().st_size == plan.budget
    assert compute_kl(case.model(IDS[None]).logits[0], compute_llama_cpp_logits(output, IDS)) < 0.02


def test_copied_matrices_stay_float_under_budget_and_compare_reads_them(tmp_path, output):
    case, permutation = Case(tmp_path), torch.randperm(128)
    up, down = "blk.1.ffn_up.weight", "blk.1.ffn_down.weight"
    case.tensors |= {up: case.tensors[up][permutation], down: case.tensors[down][:, permutation]}
    case.target()
    directory, options = case.source.directory, {"template": case.template}
    result = menobit.run(
        shrink_plan(menobit.plan(directory, output, bits=10, reparameterize=True, **options))
    )
    assert result.formats["model.layers.1.mlp.down_proj.weight"] == "f16"
    assert compute_kl(case.model(IDS[None]).logits[0], compute_llama_cpp_logits(output, IDS)) < 0.02
    template_result, output_result = menobit.compare(
        directory, [case.template, output], windows=1, answers=False, **options
    )
    assert template_result.kl < 1e-4 < output_result.kl < 0.02


def test_invalid_template_options_are_refused(tmp_path, output, output_directory):
    case = Case(tmp_path)
    case.target()
    with pytest.raises(MenobitError, match="does not apply"):
        menobit.plan(case.source.directory, output_directory, template=case.template)
    with pytest.raises(MenobitError, match="inputs"):
        menobit.plan(case.source.directory, case.template, template=case.template, overwrite=True)
