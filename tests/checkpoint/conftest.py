import pytest
from jobs import shrink_plan

import menobit


@pytest.fixture(scope="session")
def pipeline_output(tiny_model, tmp_path_factory):
    """Return a checkpoint that `menobit.run` wrote, which is shared and read-only."""
    directory = tmp_path_factory.mktemp("pipeline") / "output"
    menobit.run(shrink_plan(menobit.plan(tiny_model(), directory, format="int4", effort="fast")))
    return directory
