import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig

from menobit.models.loading.meta_model import build_meta_model


def test_concurrent_builds_leave_torch_initializers_unpatched(tiny_model):
    config, expected = AutoConfig.from_pretrained(tiny_model()), dict(vars(torch.nn.init))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(build_meta_model, [config] * 40, [False] * 40))
    finally:
        sys.setswitchinterval(interval)
    assert vars(torch.nn.init) == expected
