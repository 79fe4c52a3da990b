"""Calibrating mixtures of experts."""

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import edit_weights, load_original, run_sensitivity_analysis
from round_trip import create_short_plan

import menobit
from menobit.calibration import expert_trials
from menobit.calibration.blockwise.structure import list_layer_groups
from menobit.infra.offload import OffloadStore
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.block_structure import probe_block_structure

BATCHES = [*torch.randint(400, (3, 2, 20), generator=torch.Generator().manual_seed(0))]
UNROUTED_EXPERT = "model.layers.1.mlp.experts.2"


@pytest.fixture
def model_with_unrouted_expert(tmp_path):
    """Return the directory of a model whose router never selects UNROUTED_EXPERT."""
    original = save_tiny_architecture(tmp_path / "original", "gpt_oss")
    with edit_weights(original) as weights:
        weights["model.layers.1.mlp.router.bias"][2] = -1e4
    return original


def collect_expert_inputs(model_directory):
    """Return the input rows and token weights of each expert layer group in the first block."""
    model = BlockwiseModel(
        PretrainedModelReader(model_directory), torch.device("cpu"), torch.float32
    )
    stream, block = ActivationStream(model, BATCHES, OffloadStore()), model.blocks[0]
    stream.embed_batches(model.source.read_tensor)
    structure = probe_block_structure(model, block)
    groups = [group for group in structure.layer_groups if group.expert is not None]
    with model.load_block(block, model.read_block(block)):
        inputs = stream.get_expert_inputs(block, groups[0].with_prefix(block).input_module)
        return {group: [*inputs.iterate_rows(group)] for group in groups}


def test_expert_inputs_are_routed_tokens_with_router_weights(tmp_path):
    original = save_tiny_architecture(tmp_path / "original", "mixtral")
    model, captured = load_original(original), []
    moe = model.model.layers[0].mlp
    moe.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0].flatten(0, 1)))
    model(torch.cat(BATCHES))
    weights, expert_indices = (captured[0] @ moe.gate.weight.T).softmax(-1).topk(2)
    weights = torch.zeros(len(expert_indices), 4).scatter(
        1, expert_indices, weights / weights.sum(1, True)
    )
    for group, batches in collect_expert_inputs(original).items():
        gate, up = (captured[0] @ moe.experts.gate_up_proj[group.expert].T).chunk(2, -1)
        inputs = torch.nn.functional.silu(gate) * up if group.is_expert_output else captured[0]
        expected = inputs * weights[:, [group.expert]]
        actual = torch.cat([rows * token_weights for rows, token_weights in batches])
        assert len(actual) == (expert_indices == group.expert).sum()
        torch.testing.assert_close(actual.T @ actual, expected.T @ expected, atol=1e-3, rtol=1e-4)


def test_block_run_count_is_independent_of_expert_count(tmp_path, monkeypatch):
    calls, run_block = [], BlockwiseModel.run_block
    monkeypatch.setattr(
        BlockwiseModel, "run_block", lambda *args: calls.append(1) or run_block(*args)
    )

    def count_block_runs(expert_count):
        original = save_tiny_architecture(
            tmp_path / f"{expert_count}", "mixtral", num_local_experts=expert_count
        )
        plan = create_short_plan(
            original, tmp_path / f"{expert_count}.out", runtime="torch", effort="fast"
        )
        calls.clear()
        menobit.run(plan)
        return len(calls)

    assert count_block_runs(3) == count_block_runs(9) > 0


def test_unrouted_expert_falls_back_to_rtn_with_a_note(
    model_with_unrouted_expert, output_directory
):
    result = menobit.run(
        create_short_plan(model_with_unrouted_expert, output_directory, "int4-g32", runtime="torch")
    )
    [note] = [note for note in result.notes if "plain rounding" in note]
    assert f"1 of the experts, which got plain rounding: {UNROUTED_EXPERT}." in note
    original = load_original(model_with_unrouted_expert).model.layers[1].mlp.experts.down_proj
    dequantized = menobit.dequantize(menobit.load(output_directory, dtype=torch.float32))
    quantized = dequantized.model.layers[1].mlp.experts.down_proj

    def has_nearest_levels(expert):
        weights, levels = (part[expert].T.reshape(-1, 32) for part in (original, quantized))
        nearest = (weights[:, :, None] - levels[:, None, :]).abs().amin(-1)
        return bool(((weights - levels).abs() <= nearest + 1e-4).all())

    assert [*map(has_nearest_levels, range(4))] == [False, False, True, False]


def test_coverage_is_complete_and_unrouted_expert_has_nonzero_sensitivity(
    model_with_unrouted_expert, output_directory
):
    options = {"runtime": "torch", "activations": "int8-static", "effort": "fast", "bits": 7}
    plan = create_short_plan(model_with_unrouted_expert, output_directory, None, **options)
    result = menobit.run(plan)
    parameter_count = sum(
        values.numel() for values in load_original(model_with_unrouted_expert).parameters()
    )
    assert (
        sum(torch.Size(plan.source.shapes[name]).numel() for name in result.coverage)
        == parameter_count
    )
    unquantized = [name for name, format in result.coverage.items() if format == "unquantized"]
    routers = [f"model.layers.{block}.mlp.router.weight" for block in range(4)]
    assert [name for name in unquantized if len(plan.source.shapes[name]) > 1] == routers
    assert any("stay unquantized: model.layers.*.mlp.router.weight." in n for n in result.notes)
    assert result.damage[f"{UNROUTED_EXPERT}.down_proj.weight"] > 0


@pytest.mark.parametrize("family", ["mixtral", "llama4_text", "gpt_oss"])
def test_finished_experts_give_the_blocks_output_without_running_again(tmp_path, family):
    source = PretrainedModelReader(save_tiny_architecture(tmp_path / "original", family))
    model = BlockwiseModel(source, torch.device("cpu"), torch.float32)
    stream, block = ActivationStream(model, BATCHES, OffloadStore()), model.blocks[0]
    stream.embed_batches(source.read_tensor)
    groups = [g for g in list_layer_groups(model, block) if g.is_expert_output]
    with model.load_block(block, model.read_block(block)):
        expected = [model.run_block(block, state) for state in stream.hidden]
        inputs = stream.get_expert_inputs(block, groups[0].input_module)
        for group in groups:
            [*inputs.iterate_activations(group, None, should_cache_inputs=True)]
            inputs.accumulate_expert_output(group)
            model.get_module(group.name).weight.fill_(torch.nan)
        stream.finish_block(block)
    torch.testing.assert_close([*stream.hidden], expected)


def test_extrapolated_trials_predict_the_measured_losses(tmp_path, monkeypatch):
    original = save_tiny_architecture(tmp_path / "original", "mixtral", num_local_experts=8)

    def estimate_losses(name):
        (tmp_path / name).mkdir()
        plan = menobit.plan(original, tmp_path / name / "model", bits=5, effort="fast")
        losses = run_sensitivity_analysis(plan, torch.cat(BATCHES).tolist()).losses
        return {(n, f.name): losses[n][f] for n in losses if ".7." in n for f in losses[n]}

    extrapolated = estimate_losses("extrapolated")
    monkeypatch.setattr(expert_trials, "_FULL_TRIAL_COUNT", 8)
    measured = estimate_losses("measured")
    assert extrapolated != measured and extrapolated == pytest.approx(measured, rel=0.3)
