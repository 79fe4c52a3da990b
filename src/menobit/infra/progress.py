"""Progress callbacks."""

from collections.abc import Callable

type Advance = Callable[[int], None]
# Takes a stage's name and step count, and returns a callback for each number of finished steps.
type Progress = Callable[[str, int], Advance]


def ignore_progress(stage: str, step_count: int) -> Advance:
    return lambda finished_count: None


def add_step_callback(progress: Progress, callback: Callable[[], None]) -> Progress:
    """Wrap `progress` so that `callback` runs after every step."""

    def start_stage(stage: str, step_count: int) -> Advance:
        advance = progress(stage, step_count)

        def finish_steps(finished_count: int) -> None:
            callback()
            advance(finished_count)

        return finish_steps

    return start_stage
