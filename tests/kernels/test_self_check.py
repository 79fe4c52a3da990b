import pytest
import torch

from menobit.kernels.quantize.self_check import CheckedKernel

CPU = torch.device("cpu")


def run_trial(function, device, columns):
    return [function(torch.randn(8, columns, generator=torch.Generator().manual_seed(0)))]


def test_kernel_is_checked_once_for_each_specialization(caplog):
    widths = []

    def round_values(values):
        widths.append(values.shape[1])
        return (values + 0.5).floor()

    checked = CheckedKernel("rounding", lambda: round_values, torch.round, run_trial)
    assert all(checked.select_function(CPU, width) is round_values for width in (4, 4, 5, 4))
    assert widths == [4, 5] and not caplog.records


@pytest.mark.parametrize(
    ("load_kernel", "reason"),
    [
        (lambda: torch.floor, "differs"),
        (lambda: torch.linalg.inv, "square"),
        (lambda: __import__("missing_compiler"), "ModuleNotFoundError"),
    ],
)
def test_failed_check_selects_reference_and_warns_once(load_kernel, reason, caplog):
    checked = CheckedKernel("rounding", load_kernel, torch.round, run_trial)
    assert all(checked.select_function(CPU, 4) is torch.round for _ in range(2))
    [record] = caplog.records
    assert "rounding kernel" in record.message and reason in record.message
