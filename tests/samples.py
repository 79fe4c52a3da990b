"""Reading every sample of a source, for tests of the data readers."""

from itertools import groupby
from operator import attrgetter

from menobit.data.scanning import Scan
from menobit.data.sources import parse_text_sources


def read_samples(value, column=None, is_evaluation=False):
    """Return the non-empty samples. A plain text is one sample."""
    [source] = parse_text_sources(value, "--calibration", column, is_evaluation)
    scanned = Scan(source).iterate_samples(lambda: 1, is_only_source=True)
    groups = (
        [s.sample for s in group] for _, group in groupby(scanned, attrgetter("sample_index"))
    )
    return ["".join(parts) if len(parts) > 1 else parts[0] for parts in groups]
