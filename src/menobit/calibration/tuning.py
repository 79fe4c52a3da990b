"""Tuning a quantized model's norms and biases by gradient descent on its KL from the original."""

from functools import partial

from torch import Tensor

from menobit.algorithms.norm_tuning import apply_optimizer_step, create_optimizer_state
from menobit.calibration.interfaces import Executor, Formats

_VALIDATION_BATCH_COUNT = 6


def tune_norms_and_biases(executor: Executor, formats: Formats) -> None:
    """Change the executor's vectors only if that lowers the KL on batches that were held out."""
    store, tune = executor.workspace.resume_store.rank_local, partial(_tune, executor, formats)
    executor.workspace.process_group.run_on_rank_zero(
        lambda: executor.set_vectors(store.get_or_compute("tuned vectors", tune))
    )


def _tune(executor: Executor, formats: Formats) -> dict[str, Tensor]:
    validation_count = min(_VALIDATION_BATCH_COUNT, executor.count_tuning_batches() // 4)
    if not validation_count:
        return {}
    workspace = executor.workspace.rank_local.create_namespace("tuning")
    batch_count = validation_count + executor.config.tuning_sequence_count
    model = executor.create_tuning_model(formats, batch_count, workspace)
    if not model.vectors:
        return {}
    indices = {name: index for index, name in enumerate(model.vectors)}
    initial_states = map(create_optimizer_state, model.vectors.values())
    states = workspace.offload_store.create_cache(initial_states)

    def read_vector(name: str) -> Tensor:
        return states[indices[name]][0]

    def measure_kl() -> float:
        sums = [model.compute_kl(batch, read_vector) for batch in range(validation_count)]
        return sum(kl for kl, _ in sums) / sum(token_count for _, token_count in sums)

    initial_kl = workspace.resume_store.get_or_compute("initial KL", measure_kl)
    steps = [*map(str, range(model.batch_count - validation_count))]
    advance = executor.progress("Tuning", len(steps))
    for step in map(int, workspace.resume_store.iterate_steps("descent", steps, [states], advance)):
        for name, gradient in model.iterate_gradients(validation_count + step, read_vector):
            state = states[index := indices[name]]
            states[index] = apply_optimizer_step(state, gradient, initial_kl, step, len(steps))
    for name, index in indices.items():  # validate the values as they will be stored
        stored = read_vector(name).to(executor.target.get_dtype(name)).float()
        states[index] = create_optimizer_state(stored)
    tuned = {name: read_vector(name).clone() for name in indices}
    return tuned if measure_kl() < initial_kl else {}
