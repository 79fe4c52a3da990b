"""Weights that `torch.save` wrote are mapped lazily, and a pickle's code never runs."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from menobit.errors import MenobitError
from menobit.models.loading.files import WEIGHTS_FILE
from menobit.models.loading.lazy_tensors import list_tensors
from menobit.models.loading.reader import PretrainedModelReader


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save_pickle(request):
    return lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=request.param)


@pytest.mark.parametrize("shard_count", [1, 2])
def test_reader_reads_pickled_weights(mutable_model, publish, save_pickle, shard_count):
    expected = {k: v.clone() for k, v in load_file(mutable_model / WEIGHTS_FILE).items()}
    (mutable_model / WEIGHTS_FILE).unlink()
    names = [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
    names = names if shard_count > 1 else ["pytorch_model.bin"]
    weight_map = {key: names[index % shard_count] for index, key in enumerate(expected)}
    for name in names:
        save_pickle(
            {k: v for k, v in expected.items() if weight_map[k] == name}, mutable_model / name
        )
    if shard_count > 1:
        index = json.dumps({"weight_map": weight_map})
        (mutable_model / "pytorch_model.bin.index.json").write_text(index)
    source = PretrainedModelReader(publish(mutable_model))
    assert source.is_downloaded == (source.hub_name is None)
    torch.testing.assert_close({name: source.read_tensor(name) for name in source.shapes}, expected)
    assert source.notes == [] and source.get_mtp_tensors() == {}


def test_pickled_views_keep_offsets_and_strides(tmp_path, save_pickle):
    flat = torch.randn(100)
    expected = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "slice": flat[7:31].view(4, 6),
        "transposed": flat[40:].view(6, 10).T,
        "expanded": torch.arange(5).expand(2, 5),
        "parameter": torch.nn.Parameter(torch.randn(3, 2).bfloat16()),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 4),
    }
    save_pickle(expected | {"_extra_state": None}, tmp_path / "a.bin")
    actual = {key: tensor.read_rows() for key, tensor in list_tensors([tmp_path / "a.bin"]).items()}
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_pickled_data_is_read_on_demand(tmp_path, save_pickle):
    save_pickle({"w": torch.full((64,), 7, dtype=torch.uint8)}, path := tmp_path / "a.bin")
    tensor = list_tensors([path])["w"]
    path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\3" * 64))
    assert (tensor.read_rows() == 3).all()


def test_pickle_with_code_is_refused_by_name(tmp_path, save_pickle):
    class CreatesMarker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_pickle({"w": torch.ones(2), "hook": CreatesMarker()}, tmp_path / "a.bin")
    with pytest.raises(MenobitError, match=r"a\.bin is a pickle that would run code \(\w+\.mkdir"):
        list_tensors([tmp_path / "a.bin"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("state", "length", "message"),
    [
        ({"w": torch.ones(999)}, -900, "truncated"),
        ({"w": torch.ones(9)}, 0, "truncated"),
        ({"state_dict": {"w": torch.ones(9)}}, None, "state_dict.* hold no tensors"),
        ([torch.ones(9)], None, "holds a list"),
    ],
)
def test_damaged_pickle_is_refused(tmp_path, save_pickle, state, length, message):
    save_pickle(state, path := tmp_path / "a.bin")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(MenobitError, match=message):
        list_tensors([path])
