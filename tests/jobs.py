"""Helpers that run the pipeline on tiny models, and score the result independently of menobit."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import menobit
from menobit.calibration.blockwise.executor import BlockwiseExecutor
from menobit.calibration.engine import analyze_sensitivity
from menobit.infra.offload import OffloadStore
from menobit.infra.precision import use_matmul_dtype
from menobit.infra.process_group import SINGLE_PROCESS
from menobit.infra.progress import ignore_progress
from menobit.infra.resume_store import ResumeStore
from menobit.infra.workspace import Workspace


def run_quantization(model, output, effort="fast", **options):
    return menobit.run(menobit.plan(model, output, effort=effort, **options))


def truncate_dataset(plan):
    """Calibrate on 64 tokens of each sequence, and verify on prose only."""
    sequences = [sequence[:64] for sequence in plan.dataset.sequences]
    held_out = {"prose": plan.dataset.held_out["prose"]}
    return replace(plan, dataset=replace(plan.dataset, sequences=sequences, held_out=held_out))


def reduce_calibration(plan):
    """Calibrate on 48 sequences of 128 tokens, which is still enough for output Hessians."""
    sequences = [sequence[:128] for sequence in plan.dataset.sequences[:48]]
    config = replace(plan.config, gradient_sequence_count=40, sensitivity_sequence_count=40)
    return replace(plan, dataset=replace(plan.dataset, sequences=sequences), config=config)


def shrink_plan(plan, sequence_count=8, length=48):
    """Keep every stage of `plan`, but run it on `sequence_count` sequences of `length` tokens."""
    dataset = plan.dataset
    sequences = [sequence[:length] for sequence in dataset.sequences[:sequence_count]]
    held_out = {"prose": [sequence[:length] for sequence in dataset.held_out["prose"]]}
    config = replace(
        plan.config, gradient_sequence_count=4, sensitivity_sequence_count=6, max_answer_tokens=4
    )
    dataset = replace(dataset, sequences=sequences, held_out=held_out)
    return replace(plan, dataset=dataset, config=config)


@contextmanager
def edit_weights(directory):
    path = directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield weights
    save_file(weights, path, metadata={"format": "pt"})


def run_sensitivity_analysis(plan, sequences):
    """Differentiate all of `sequences`, in float32."""
    plan.source.fetch_weights()
    executor = BlockwiseExecutor(
        target=plan.target,
        config=replace(plan.config, gradient_sequence_count=len(sequences)),
        workspace=Workspace(
            ResumeStore(plan.destination.path.parent, SINGLE_PROCESS), OffloadStore()
        ),
        progress=ignore_progress,
        device=plan.device,
        sequences=sequences,
        seed=0,
    )
    with use_matmul_dtype(torch.float32):
        return analyze_sensitivity(executor, plan.candidate_formats)


def load_original(directory):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(directory, **options).eval().requires_grad_(False)


def load_in_transformers(path):
    options = {"gguf_file": path.name, "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(path.parent, **options).eval().requires_grad_(False)


def compute_kl(expected_logits, logits):
    log_p, log_q = expected_logits.log_softmax(-1), logits.log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def read_weight_bytes(output):
    return (output / "model.safetensors" if output.is_dir() else output).read_bytes()
