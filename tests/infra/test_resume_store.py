import pytest
import torch

from menobit.infra import resume_store
from menobit.infra.offload import OffloadStore
from menobit.infra.process_group import SINGLE_PROCESS
from menobit.infra.resume_store import ResumeStore


@pytest.mark.parametrize(("element_count", "repeated_steps"), [(1, "g"), (9_000_000, "efg")])
def test_iterate_steps_saves_large_states_less_often(
    tmp_path, monkeypatch, element_count, repeated_steps
):
    """A 36 MB state is saved after 0.8 seconds, and each step takes 0.25 seconds."""
    finished_steps, store = [], ResumeStore(tmp_path, SINGLE_PROCESS)
    monkeypatch.setattr(resume_store.time, "monotonic", lambda: len(finished_steps) / 4)

    def run_steps(interrupted_step=None):
        state = OffloadStore().create_cache([torch.zeros(element_count)])
        for step in store.iterate_steps("sums", "abcdefg", [state], int):
            if step == interrupted_step:
                raise KeyboardInterrupt
            state[0] = state[0] + 1
            finished_steps.append(step)
        return state[0].unique().tolist()

    with pytest.raises(KeyboardInterrupt):
        run_steps(interrupted_step="g")
    assert run_steps() == run_steps() == [7]
    assert "".join(finished_steps) == "abcdef" + repeated_steps
