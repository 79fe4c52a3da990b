"""Writing and reading back an output on several threads."""

import pytest
import torch
from jobs import read_weight_bytes, shrink_plan

import menobit
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.execution.parallel_reader import ParallelReader
from menobit.models.loading.reader import PretrainedModelReader


@pytest.mark.parametrize("runtime", ["llama.cpp", "torch", "vllm"])
def test_threads_do_not_change_the_output(tiny_model, output, three_threads, monkeypatch, runtime):
    monkeypatch.setattr("menobit.targets.gguf.reader._TASK_SIZE", 1000)
    monkeypatch.setattr("menobit.targets.gguf.reader._CHUNK_SIZE", 300)
    output = output if runtime == "llama.cpp" else output.with_suffix("")
    format = "q4_0" if runtime == "llama.cpp" else "int4-g32"
    options = {"runtime": runtime, "format": format, "effort": "fast", "overwrite": True}
    plan = shrink_plan(menobit.plan(tiny_model(), output, **options))
    threaded = menobit.run(plan).score, read_weight_bytes(output)
    for module in ("infra.parallel_map", "models.execution.parallel_reader"):
        monkeypatch.setattr(
            f"menobit.{module}.parallel_map", lambda f, items, *_, **__: map(f, items)
        )
    assert (menobit.run(plan).score, read_weight_bytes(output)) == threaded


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_reader_reads_each_parameter_once_in_a_resumed_pass(tiny_model, three_threads, device):
    source, names = PretrainedModelReader(tiny_model(layers=3)), []
    model = BlockwiseModel(source, torch.device("cpu"), torch.float32)
    model.device = torch.device(device)  # only selects the look-ahead
    read = ParallelReader(model, lambda name: names.append(name) or source.read_tensor(name))
    for block in model.blocks[1:]:
        for name in (*model.get_parameter_names(block), source.head):
            assert torch.equal(read(name), source.read_tensor(name))
    assert len(names) - 1 == len(set(names)) == 2 * len(model.get_parameter_names(block)) + 1
    first_name = model.get_parameter_names(model.blocks[0])[0]
    assert torch.equal(read(first_name), source.read_tensor(first_name))
