"""Make vLLM's model classes constructible on a CPU, without its server or its compiled kernels.

Model definitions, quantization configs and weight loaders are vLLM's own. Only the selection of
kernels and the server's dependencies are replaced. This patches the process, so call it in a
worker process.
"""

import importlib
import logging
import os
import pkgutil
import re
import sys
import tempfile
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
from pydantic_core.core_schema import any_schema

# test.sh installs the wheel here, so that no other test finds it on sys.path.
INSTALL_DIRECTORY = Path(sys.prefix, "vllm")
_SERVER_PACKAGES = """
    aiohttp anthropic blake3 cv2 fastapi ijson jsonschema llguidance meteorjson mistral_common
    openai openai_harmony oss_harmony partial_json_parser prometheus_client starlette tiktoken
    torchaudio uvicorn uvloop watchfiles xgrammar
"""
_SERVER_DEPENDENCIES = frozenset(_SERVER_PACKAGES.split())
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_LINEAR_SELECTOR = re.compile(r"(init|choose)_\w+_linear_kernel")
_EXPERT_SELECTOR = re.compile(r"select_\w+_moe_backend")


class _PlaceholderType(type):
    """A class that vLLM may subclass, instantiate, subscript or use in a pydantic annotation."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _PlaceholderType(name, (_Placeholder,), {})

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())


class _Placeholder(metaclass=_PlaceholderType):
    def __init__(self, *arguments, **keywords):
        pass

    def __call__(self, decorated):
        return decorated

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return any_schema()


class _ServerDependencyImporter:
    """Serves only vLLM's imports: transformers must still see those packages as absent."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        is_from_vllm = frame.f_globals["__name__"].partition(".")[0] == "vllm"
        if is_from_vllm and name.partition(".")[0] in _SERVER_DEPENDENCIES:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _create_placeholder_module(spec.name)

    def exec_module(self, module):
        pass


def _create_placeholder_module(name):
    module = ModuleType(name)
    module.__getattr__ = lambda attribute: getattr(_Placeholder, attribute)
    return module


def initialize_vllm():
    if not (INSTALL_DIRECTORY / "vllm").is_dir():
        raise FileNotFoundError(f"vLLM is not installed in {INSTALL_DIRECTORY}. Run ./test.sh.")
    global _state_directory
    _state_directory = tempfile.TemporaryDirectory()
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": _state_directory.name,
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.path.append(str(INSTALL_DIRECTORY))
    # Its results are cached, and a placeholder in sys.modules would count as installed.
    from transformers.utils import import_utils

    for package in _SERVER_DEPENDENCIES:
        getattr(import_utils, f"is_{package}_available", bool)()
    sys.meta_path.append(_ServerDependencyImporter())
    _replace_platform_checks()
    _replace_kernel_selectors()
    _initialize_process_group()


def _replace_platform_checks():
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.import_kernels = CpuPlatform.check_and_update_config = MagicMock()

    from vllm.model_executor.models import registry
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def get_attention_backend(selected_backend, attn_selector_config, **_):
        name = "CPU_MLA" if attn_selector_config.use_mla else "CPU_ATTN"
        return AttentionBackendEnum[name].get_path()

    # Sparse attention refuses a dense backend, though its weights do not depend on the backend.
    AttentionBackendEnum.CPU_MLA.get_class().get_impl_cls().is_sparse = True
    sys.modules["vllm.vllm_flash_attn"] = _create_placeholder_module("vllm.vllm_flash_attn")
    CpuPlatform.get_attn_backend_cls = staticmethod(get_attention_backend)
    MULTIMODAL_REGISTRY.get_processing_info = MagicMock()  # the tiny models have no processor
    registry._run_in_subprocess = lambda inspect: inspect()  # a subprocess would lack the patches


def _replace_kernel_selectors():
    package = importlib.import_module(f"{_QUANTIZATION}.compressed_tensors")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    names = [info.name for info in found if not re.search("flydsl|transform", info.name)]
    kernel = MagicMock(__name__="Kernel")
    for module in map(importlib.import_module, [*names, f"{_QUANTIZATION}.mxfp4"]):
        for name in dir(module):
            if _LINEAR_SELECTOR.fullmatch(name):
                setattr(module, name, lambda *_, **__: kernel)
            elif _EXPERT_SELECTOR.fullmatch(name):
                setattr(module, name, lambda *_, **__: (kernel, kernel))
    torch.ops._C = MagicMock()  # activation layers look up their compiled kernels when constructed
    config_class = package.compressed_tensors.CompressedTensorsConfig
    config_class._check_scheme_supported = staticmethod(lambda *_, **__: True)


def _initialize_process_group():
    from vllm import distributed
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    store = Path(_state_directory.name, "store").as_uri()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
