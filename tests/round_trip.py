"""Quantizing a model, reloading the output, and comparing logits with transformers' own."""

from dataclasses import dataclass, replace

import torch
import transformers
from jobs import compute_kl, edit_weights, shrink_plan

import menobit

MAX_RELATIVE_ERROR = 0.05  # of the median token's logits


@dataclass
class RoundTrip:
    error: float  # relative error of the reloaded model's logits
    rtn_error: float  # the same for 8-bit round-to-nearest, computed without menobit
    control_error: float  # the reloaded model's error against an original with one matrix negated
    kl: float
    reported_kl: float
    result: object

    @property
    def is_match(self):
        kl_agrees = abs(self.kl - self.reported_kl) <= 0.1 * self.kl + 1e-6
        # Top-k selection of keys or experts in a random model can amplify any quantization error.
        tolerance = max(MAX_RELATIVE_ERROR, 1.5 * self.rtn_error)
        return self.error < tolerance < self.control_error and kl_agrees


def create_short_plan(original, output, format="int8-g32", **options):
    """Return a plan that runs every stage of its preset on a few short sequences."""
    plan = shrink_plan(menobit.plan(original, output, format=format, **options), 6, 24)
    config = replace(
        plan.config, annealing_sweep_count=0, max_answer_tokens=2, tuning_sequence_count=1
    )
    if config.correct_upstream_error:
        config = replace(config, min_tuning_kl=0.0)
    held_out = {"prose": plan.dataset.held_out["prose"][:2]}
    return replace(plan, config=config, dataset=replace(plan.dataset, held_out=held_out))


def load_with_transformers(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    # A directory for vLLM may have vLLM's name for the class.
    is_multimodal = config.get_text_config() is not config
    auto_class_name = "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
    model_class = getattr(transformers, config.architectures[0], None)
    model, loading_info = (model_class or getattr(transformers, auto_class_name)).from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    return model.eval()


def load_with_float_scales(directory):
    """Upcast the stored scales, or transformers rounds decoded expert weights to 16 bits."""
    with edit_weights(directory) as weights:
        weights |= {key: weights[key].float() for key in weights if key.endswith(".weight_scale")}
    return load_with_transformers(directory)


@torch.no_grad()
def run_round_trip(plan):
    result = menobit.run(plan)
    ids = torch.tensor(plan.dataset.held_out["prose"])
    if plan.target.runtime == "torch":
        reloaded = menobit.load(result.path, dtype=torch.float32)
    else:
        reloaded = load_with_float_scales(result.path)
    original = load_with_transformers(plan.source.directory)

    def compute_centred_logits(model):
        logits = model(input_ids=ids, use_cache=False).logits.float()
        return logits - logits.mean(-1, keepdim=True)

    actual, expected = compute_centred_logits(reloaded), compute_centred_logits(original)
    error, kl = _compute_median_error(actual, expected), compute_kl(expected, actual)
    _quantize_int8_rtn(original)
    rtn_error = _compute_median_error(compute_centred_logits(original), expected)
    _negate_matrix(original, plan)
    control_error = _compute_median_error(actual, compute_centred_logits(original))
    return RoundTrip(error, rtn_error, control_error, kl, result.score.kl, result)


def _compute_median_error(actual, expected):
    """Use the median over tokens, since quantization routes a few tokens to other experts."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def _quantize_int8_rtn(model):
    for values in model.parameters():
        if values.ndim > 1 and values.shape[-1] % 32 == 0:
            groups = values.view(-1, 32)
            step = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            groups.copy_((groups / step).round() * step)


def _negate_matrix(original, plan):
    """Negate the first block's last matrix, in every expert if it is a fused parameter."""
    source = plan.source
    names = [name for name in plan.target.matrices if source.get_block(name)]
    name = [name for name in names if source.get_block(name) == source.get_block(names[0])][-1]
    name = source.expert_parts[name].fused_name if name in source.expert_parts else name
    suffix = name.removeprefix(source.get_block(name).rsplit(".", 2)[0])
    next(values for key, values in original.named_parameters() if key.endswith(suffix)).neg_()
