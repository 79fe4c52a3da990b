"""The torch settings under which a run computes."""

import pytest
import torch

from menobit.infra.precision import use_default_torch_modes


@pytest.mark.parametrize(("device", "backend"), [("cuda", "cuda"), ("cpu", "mkldnn")])
def test_reduced_float32_precision_of_the_caller_is_suspended(device, backend, request):
    matmul = getattr(torch.backends, backend).matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", previous))
    with use_default_torch_modes(torch.device(device)):
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
