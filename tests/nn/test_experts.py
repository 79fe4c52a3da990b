"""Split experts, compared with transformers' fused modules."""

import pytest
import torch
from architectures import create_tiny_model

from menobit.nn.experts import SplitModule, join_experts, split_experts

IDS = torch.randint(400, (2, 12), generator=torch.Generator().manual_seed(0))
MODEL_TYPES = [
    "mixtral",
    "gpt_oss",
    "aria_text",
    "nemotron_h",
    "ergo",
    "llama4_text",
    "dbrx",
    "jetmoe",
]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_split_experts_preserves_logits_and_join_experts_reverts_it(model_type):
    model = create_tiny_model(model_type)
    expected, state_dict = model(IDS, use_cache=False).logits, model.state_dict()
    slices = split_experts(model)
    assert slices
    assert (
        not {expert_slice.fused_name for expert_slice in slices.values()}
        & model.state_dict().keys()
    )
    for name, expert_slice in slices.items():
        assert torch.equal(
            model.get_parameter(name), expert_slice.get_view(state_dict[expert_slice.fused_name])
        )
    torch.testing.assert_close(model(IDS, use_cache=False).logits, expected, atol=1e-4, rtol=0)
    join_experts(model)
    torch.testing.assert_close(model.state_dict(), state_dict, atol=0, rtol=0)
    assert torch.equal(model(IDS, use_cache=False).logits, expected)


def test_split_experts_skips_a_module_with_a_different_forward():
    model = create_tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts

    class DoubledExperts(type(experts)):
        def forward(self, hidden, indices, weights):
            return 2 * super().forward(hidden, indices, weights)

    experts.__class__ = DoubledExperts
    split_experts(model)
    is_split = [isinstance(layer.mlp.experts, SplitModule) for layer in model.model.layers]
    assert is_split == [False, True, True, True]
