"""The simulated CUDA device: each of its checks fails when it should, and only then."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from simulated_cuda import HAS_GPU, simulate_cuda
from simulated_cuda.trace import count_by_location

import menobit
from menobit.infra.offload import view_as_bytes
from menobit.infra.serialization import deserialize, serialize
from menobit.nn.cpu_matmul import get_cpu_decoder
from menobit.nn.packed_layers import find_packed_matrices

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the simulator would hide the real device")

# Expressions of `matrix` and `indices`, which are on the device, and `host`, which is not.
ERRORS = {
    "matrix + host": "same device",
    "matrix @ host": "same device",
    "torch.cat([matrix, host])": "same device",
    "host.sum().add_(matrix.sum())": "same device",
    "host[indices]": "same device",
    "matrix.index_select(0, torch.arange(2))": "same device",
    "matrix.index_put_((indices,), host)": "same device",
    "torch.from_numpy(host.numpy()) * matrix": "same device",
    "matrix.T.numpy()": "numpy",
    "matrix.normal_(generator=torch.Generator())": "generator",
    "torch.rand(2, device='cuda', generator=torch.Generator())": "generator",
    "torch.rand(2, generator=torch.Generator('cuda'))": "generator",
    "matrix.to_mkldnn()": "not implemented",
    "torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, 'none', [], '')": "not implemented",
    "matrix.long() @ matrix.long()": "not implemented",
    "matrix.pin_memory()": "pinned",
}
SYNCHRONIZING = """
matrix.sum().item()
float(matrix[0, 0])
bool(matrix.any())
matrix.tolist()
matrix.cpu()
matrix.numpy(force=True)
matrix.nonzero()
torch.where(matrix > 0)
matrix[matrix > 0]
matrix[indices[0]]
matrix[[0, 1]]
matrix[torch.arange(2)]
matrix.__setitem__((indices, indices), 1.0)
matrix.masked_select(matrix > 0)
matrix.masked_fill(matrix > 0, matrix.sum())
matrix.equal(matrix)
indices.unique()
indices.bincount()
indices.repeat_interleave(indices)
torch.linalg.cholesky(matrix)
torch.linalg.cholesky_ex(matrix, check_errors=True)
torch.linalg.inv(matrix)
torch.linalg.eigh(matrix)
host.to(matrix)
host.copy_(matrix, non_blocking=True)
torch.tensor([1.0], device='cuda')
torch.tensor([matrix.sum()])
torch.cuda.synchronize()
torch.cuda.current_stream().synchronize()
torch.cuda.current_stream().record_event().synchronize()
""".strip().splitlines()
ASYNCHRONOUS = """
matrix * host.sum()
matrix[indices]
matrix.to('cuda', torch.float64)
matrix.new_zeros(2)
matrix.index_put_((matrix > 0,), torch.tensor(1.0))
torch.where(matrix > 0, 1.0, 0.0)
torch.nn.functional.one_hot(indices, 3)
torch.linalg.cholesky_ex(matrix).L
indices.repeat_interleave(indices, output_size=3)
host.pin_memory().to('cuda', non_blocking=True)
torch.rand(2, device='cuda', generator=torch.Generator('cuda'))
matrix.clone().normal_(generator=torch.Generator('cuda'))
matrix.__deepcopy__({})
""".strip().splitlines()


@pytest.fixture
def trace():
    with simulate_cuda() as trace:
        yield trace


def evaluate_expression(expression):
    matrix, indices = torch.eye(3, device="cuda"), torch.arange(3, device="cuda")
    return eval(expression, globals(), {"matrix": matrix, "indices": indices, "host": torch.eye(3)})


@pytest.mark.parametrize("expression", ERRORS)
def test_raises_as_cuda_does(trace, expression):
    with pytest.raises((RuntimeError, TypeError), match=ERRORS[expression]):
        evaluate_expression(expression)


@pytest.mark.parametrize("expression", SYNCHRONIZING)
def test_synchronization_is_recorded_once(trace, expression):
    evaluate_expression(expression)
    with torch.inference_mode():  # where composite operators are not decomposed
        evaluate_expression(expression)
    assert len(trace.synchronizations) == 2


@pytest.mark.parametrize("expression", ASYNCHRONOUS)
def test_asynchronous_operator_stays_on_device(trace, expression):
    assert evaluate_expression(expression).device == torch.device("cuda", 0)
    assert not trace.synchronizations and not trace.host_copies


def test_records_name_stage_and_source_location_in_any_thread(trace):
    trace.start_stage("Saving", 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(view_as_bytes, torch.ones(2, device="cuda")).result()
    [location], [record] = count_by_location(trace.host_copies), trace.synchronizations
    assert location.startswith("Saving: infra/offload.py:")
    assert record.is_inside(view_as_bytes) and not record.is_inside(serialize)


def test_gradients_and_serialized_tensors_keep_their_devices(trace):
    host, weight = torch.ones(3, requires_grad=True), torch.ones(3, device="cuda").requires_grad_()
    (host.cuda() * weight)[1:].sum().backward()
    loaded = deserialize(io.BytesIO(serialize([host.grad, weight.grad])))
    assert [tensor.device.type for tensor in loaded] == ["cpu", "cuda"]
    assert [tensor.tolist() for tensor in loaded] == [[0, 1, 1]] * 2


def test_non_blocking_download_is_poisoned_until_its_stream_or_event_is_awaited(trace):
    values = torch.ones(2, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        first = values.to("cpu", non_blocking=True)
        event = stream.record_event()
        second = values.to("cpu", torch.uint8, non_blocking=True)
    assert len(trace.host_copies) == 2 and not trace.synchronizations
    torch.cuda.current_stream().synchronize()
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1, 1] and second.tolist() == [255, 255]
    torch.cuda.current_stream().wait_stream(stream)
    values.sum().item()
    assert second.tolist() == [1, 1]


def test_upload_follows_download_on_same_stream(trace):
    offloaded = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert offloaded.cuda(non_blocking=True).tolist() == [1, 1]


def test_reusing_pinned_memory_during_upload_raises(trace):
    buffer = torch.ones(2, pin_memory=True)
    buffer.cuda(non_blocking=True)
    buffer.zero_()
    with pytest.raises(RuntimeError, match="modified during a non-blocking copy"):
        torch.cuda.synchronize()


def test_numba_kernel_rejects_device_address(trace):
    [matrix] = find_packed_matrices(menobit.quantize(torch.nn.Linear(64, 8), "int4-g32")).values()
    with pytest.raises(RuntimeError, match="address of device memory"):
        get_cpu_decoder(matrix.packing.key)(matrix.data.cuda(), torch.arange(2))


@pytest.mark.filterwarnings("error:A GPU kernel")
def test_interpreted_triton_kernel_takes_only_device_tensors():
    weights = pytest.importorskip("menobit.kernels.matmul.triton.weights")
    layer = menobit.quantize(torch.nn.Linear(64, 8), "int4-g32")
    inputs = torch.randn(2, 64)
    expected = torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    with simulate_cuda(interpret_kernels=True), torch.no_grad():
        outputs = layer.cuda()(inputs.cuda())
        assert outputs.is_cuda
        with pytest.raises(ValueError, match="cpu tensor"):
            weights.dequantize_rows_kernel[1,](inputs)
    torch.testing.assert_close(outputs, expected, atol=0.02, rtol=0)


def test_torch_is_restored():
    def copy_attributes():
        owners = torch, torch.cuda, torch.Tensor, torch.UntypedStorage, torch.autocast
        return [dict(vars(owner)) for owner in owners]

    expected = copy_attributes()
    with pytest.raises(TypeError), simulate_cuda():
        (values := torch.ones(2, device="cuda")).numpy()
    assert copy_attributes() == expected
    assert (values + torch.ones(2)).numpy().tolist() == [2, 2]
