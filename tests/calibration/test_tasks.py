"""Stacking changes no result, and on a device the solver never waits for the host."""

from dataclasses import replace

import pytest
import torch
from simulated_cuda import HAS_GPU, simulate_cuda, use_cuda

from menobit.algorithms import gptq, stack_quantizer
from menobit.algorithms.hessian import HessianFactor, factor_for_formats
from menobit.algorithms.output_hessian import OutputHessianAccumulator
from menobit.algorithms.statistics import CalibrationStatistics
from menobit.calibration.config import get_preset
from menobit.calibration.tasks import QuantizationTask, flatten_matrix, run_tasks
from menobit.calibration.trials import TrialGroup, measure_format_errors, measure_group_errors
from menobit.formats.rotated import RotatedFormat
from menobit.formats.tiers import parse_tiered_format as parse_format
from menobit.infra.precision import use_matmul_dtype
from menobit.infra.process_group import SINGLE_PROCESS

CONFIG = replace(get_preset("fast"), scale_candidate_count=8, annealing_sweep_count=2)


def create_factor(formats, columns):
    mixing = torch.eye(columns) + torch.randn(columns, columns) / columns**0.5 / 2
    return factor_for_formats(formats, mixing @ mixing.T, 10**4)


def move_factor(factor, device):
    return HessianFactor(factor.permutation.to(device), factor.upper.to(device), factor.damping)


def create_output_factor(weight, block_size):
    accumulator = OutputHessianAccumulator(weight.norm(dim=1), block_size)
    directions = torch.randn(2, len(weight)).to(weight.device)
    for _ in range(2):
        accumulator.add_batch(torch.randn(100, 2).to(weight.device) @ directions)
    factor = accumulator.compute_factor()
    assert factor
    return factor


def create_tasks(format, columns, expert_count, row_counts=(5, 11), block_size=0):
    """Each expert has a factor, except the last, and a matrix for each of `row_counts`."""
    tasks = {}
    for expert in range(expert_count):
        factor = create_factor([format], columns)
        statistics = CalibrationStatistics(factor, factor.hessian.diagonal())
        for row_count in row_counts:
            weight = torch.randn(row_count, columns) * (1 + expert)
            tasks[f"{expert}.{row_count}"] = QuantizationTask(
                weight=weight,
                format=format,
                statistics=statistics if expert < expert_count - 1 else None,
                correction=0.01 * torch.randn_like(weight) if block_size else None,
                output_factor=create_output_factor(weight, block_size) if block_size else None,
                row_ranking=torch.randperm(row_count),
            )
    return tasks


def move_tasks(tasks, device):
    moved = {id(None): None}
    for statistics in (task.statistics for task in tasks.values() if task.statistics):
        factor = move_factor(statistics.factor, device)
        moved[id(statistics)] = CalibrationStatistics(factor, factor.hessian.diagonal())
    return {
        name: replace(
            task,
            weight=task.weight.to(device),
            correction=None if task.correction is None else task.correction.to(device),
            statistics=moved[id(task.statistics)],
        )
        for name, task in tasks.items()
    }


@pytest.mark.parametrize("block_size", [0, 3, 64])
@pytest.mark.parametrize("name", ["q4_k", "iq3_xxs", "nvfp4", "int3-row-asym", "int4-g64-keep2"])
def test_stacked_tasks_equal_separate_tasks(name, block_size):
    tasks = create_tasks(parse_format(name), 512, 3, (5, 70), block_size)
    for key, stacked in run_tasks(tasks, CONFIG, SINGLE_PROCESS).items():
        separate = run_tasks({key: tasks[key]}, CONFIG, SINGLE_PROCESS)[key]
        # A matmul's rounding depends on its shape, and may change the later codes of a row.
        is_equal = torch.isclose(stacked.dequantize(), separate.dequantize()).all(1)
        assert is_equal.float().mean() > 0.75
        tensors = flatten_matrix(stacked).values()
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


def test_result_is_independent_of_thread_count(three_threads):
    tasks, results = create_tasks(parse_format("q4_k"), 256, 3, (30, 11)), []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        matrices = run_tasks(tasks, CONFIG, SINGLE_PROCESS).values()
        results.append(torch.cat([matrix.dequantize() for matrix in matrices]))
    assert torch.equal(*results)


@pytest.mark.parametrize(("max_size", "expected"), [(1 << 30, 2), (2 * 64 * (64 + 16), 5)])
def test_experts_share_kernel_calls_up_to_stack_size(max_size, expected, monkeypatch):
    select_kernel, batch_sizes = stack_quantizer.select_gptq_kernel, []

    def select_recording_kernel(*arguments):
        def run_kernel(state, *rest):
            batch_sizes.append(len(state.values))
            select_kernel(*arguments)(state, *rest)

        return run_kernel

    monkeypatch.setattr(stack_quantizer, "select_gptq_kernel", select_recording_kernel)
    monkeypatch.setattr(gptq, "_MAX_CPU_STACK_SIZE", max_size)
    run_tasks(create_tasks(parse_format("q4_0"), 64, 9), CONFIG, SINGLE_PROCESS)
    assert len(batch_sizes) == expected and sum(batch_sizes) == 9


DEVICE_FORMATS = [
    *map(parse_format, ["iq4_nl", "nvfp4", "fp8-e4m3-b1x32", "int4-b5x16", "int4-row-asym"]),
    *map(parse_format, ["int4-g32-offset-keep2", "q5_1:2+q4_0", "bf16"]),
    RotatedFormat.from_format(parse_format("q4_0"), 16),
]


@pytest.mark.parametrize(
    ("format", "columns", "block_size"),
    [
        *((format, 32, 0) for format in DEVICE_FORMATS),
        (parse_format("q4_0"), 32, 2),
        (parse_format("q4_0"), 288, 0),
        (parse_format("q2_k"), 256, 0),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_device_solve_matches_cpu_without_synchronizing(format, columns, block_size):
    tasks = create_tasks(format, columns, 3, (5, 10), block_size)
    expected = run_tasks(tasks, CONFIG, SINGLE_PROCESS)
    with use_cuda() as trace:
        moved = move_tasks(tasks, "cuda")
        run_tasks(move_tasks(tasks, "cuda"), CONFIG, SINGLE_PROCESS)  # checks kernels, fills caches
        trace.synchronizations.clear()
        matrices = run_tasks(moved, CONFIG, SINGLE_PROCESS)
        values = {name: matrix.dequantize() for name, matrix in matrices.items()}
        assert not trace.synchronizations
        assert all(t.is_cuda for m in matrices.values() for t in flatten_matrix(m).values())
        actual = {name: value.cpu() for name, value in values.items()}
    errors = [
        sum((result[name] - task.weight).square().sum() for name, task in tasks.items())
        for result in (actual, {name: matrix.dequantize() for name, matrix in expected.items()})
    ]
    assert float(errors[0]) == pytest.approx(float(errors[1]), rel=0.03)


@pytest.mark.skipif(HAS_GPU, reason="the other tests launch the kernels on a GPU")
def test_interpreted_kernels_pass_their_checks_and_match_cpu(caplog):
    pytest.importorskip("triton")
    tasks = create_tasks(parse_format("int4-g2"), 7, 3, row_counts=(2,))
    expected = run_tasks(tasks, CONFIG, SINGLE_PROCESS)
    with simulate_cuda(interpret_kernels=True), use_matmul_dtype(torch.float32):
        matrices = run_tasks(move_tasks(tasks, "cuda"), CONFIG, SINGLE_PROCESS)
        actual = {name: matrix.dequantize().cpu() for name, matrix in matrices.items()}
    assert not caplog.records
    torch.testing.assert_close(actual, {name: m.dequantize() for name, m in expected.items()})


def create_groups(formats, columns, count, row_count=16):
    weights = [
        {f"{i}.{j}": torch.randn(row_count, columns) for j in range(2)} for i in range(count)
    ]
    return [TrialGroup(group, group, create_factor(formats, columns)) for group in weights]


def test_device_trials_match_cpu_with_two_synchronizations():
    formats = [*map(parse_format, ["iq4_nl", "q4_1", "q5_1", "bf16"])]
    groups, expected = create_groups(formats, 64, 3), {}
    candidates = {name: formats for group in groups for name in group.weights}
    for group in groups:
        expected |= measure_format_errors(*group, candidates)
    with use_cuda() as trace:
        moved = [
            ({name: w.cuda() for name, w in weights.items()}, weights, move_factor(factor, "cuda"))
            for weights, _, factor in groups
        ]
        measure_group_errors([TrialGroup(*moved[0])], candidates)  # checks the kernels
        trace.synchronizations.clear()
        trials = measure_group_errors([TrialGroup(*group) for group in moved], candidates)
        assert len(trace.synchronizations) == 2
    for name, trial in trials.items():
        assert trial.errors == pytest.approx(expected[name].errors, rel=0.02)


@pytest.mark.parametrize("uses_gptq", [False, True])
def test_trial_errors_predict_measured_errors(uses_gptq):
    names = "q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "iq3_s", "int4-g64", "int6-g64", "bf16"
    formats = [*map(parse_format, names)]
    [group] = create_groups(formats, 512, 1, row_count=64)
    trials = measure_format_errors(*group, dict.fromkeys(group.weights, formats), uses_gptq)
    weight, factor = group.weights["0.0"], group.factor
    for format in formats:
        quantized = gptq.quantize_weight(weight, format, factor if uses_gptq else None, 8)
        loss = factor.compute_loss(weight - quantized.dequantize()).sum() / (1 + factor.damping)
        expected = float(loss / weight.square().sum())
        assert trials["0.0"].errors[format.name] == pytest.approx(expected, rel=0.08), format.name


def test_output_hessian_synchronizations_do_not_depend_on_row_count():
    counts = []
    for row_count in (8, 200):
        with use_cuda() as trace:
            create_output_factor(torch.randn(row_count, 4).cuda(), 128)
            counts.append(len(trace.synchronizations))
    assert counts[0] == counts[1]
