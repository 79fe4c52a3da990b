import functools
import gc
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import triton_interpreter  # noqa: F401 (before anything imports Triton)
from converter_server import ConverterServer
from tiny import save_tiny_model

from menobit.calibration.config import PRESETS

# test.sh gives whole files to its workers, in this order. A slow file that started last would leave
# the other workers idle.
_SLOWEST_PATHS = (
    "tests/calibration/test_pretrained_quality.py",
    "tests/api/",
    "tests/pipeline/",
    "tests/targets/",
    "tests/kernels/",
    "tests/cli/",
    "tests/test_documentation.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case of the tests marked `sampled`"
    )


def pytest_collection_modifyitems(config, items):
    def get_priority(item):
        return [*map(item.nodeid.startswith, _SLOWEST_PATHS), True].index(True)

    is_selective = any(config.getoption(name, None) for name in ("keyword", "lf"))
    if not (config.getoption("exhaustive") or is_selective or "::" in "".join(config.args)):
        case_counts, selected, deselected = Counter(), [], []
        for item in items:
            stride = marker.args[0] if (marker := item.get_closest_marker("sampled")) else 1
            (deselected if case_counts[item.function] % stride else selected).append(item)
            case_counts[item.function] += 1
        config.hook.pytest_deselected(items=deselected)
        items[:] = selected
    items.sort(key=get_priority)


@pytest.fixture(scope="module", autouse=True)
def freeze_long_lived_objects():
    """Otherwise each full collection traverses the objects of torch, transformers and vLLM."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session", autouse=True)
def disable_fsync():
    """A run flushes hundreds of files, which matters only if the machine loses power."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def fork_converter():
    """Starting the converter's interpreter would take 4 s for each model."""
    with closing(ConverterServer()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("menobit.targets.gguf.converter.conversion.subprocess", server)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function that gives a tiny model's directory, which is shared and read-only."""

    @functools.cache
    def get_model_directory(family="llama", **options):
        return save_tiny_model(tmp_path_factory.mktemp(family) / "model", family, **options)

    return get_model_directory


@pytest.fixture
def mutable_model(tiny_model, tmp_path):
    """Return a private copy of the tiny Llama, which the test may modify."""
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def output(tmp_path):
    """Return a GGUF output path in an empty directory."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def output_directory(output):
    return output.with_suffix("")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def small_presets(monkeypatch):
    """Every stage of the default effort, on 16 sequences."""
    counts = {"sequence_count": 16, "max_width_sequence_count": 16, "sensitivity_sequence_count": 8}
    preset = replace(PRESETS["default"], gradient_sequence_count=8, **counts)
    monkeypatch.setitem(PRESETS, "default", replace(preset, max_answer_tokens=0))


@pytest.fixture
def three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)
