"""Reporting a library's failure on a model's file as a `MenobitError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from menobit.errors import MenobitError

_MAX_REASON_LENGTH = 300


@contextmanager
def translate_errors(component: str, model_name: str, can_trust: bool = False) -> Iterator[None]:
    """`can_trust` says that `--trust-remote-code` is unset, and would apply to `component`."""
    try:
        yield
    except MenobitError:
        raise
    except Exception as error:  # A bad file can raise almost anything in transformers.
        if can_trust and "trust_remote_code" in str(error):
            raise MenobitError(
                f"{model_name} needs to run its own code, and none of it was run. "
                "Read that code, then pass --trust-remote-code if you trust it."
            ) from error
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        raise MenobitError(f"The {component} of {model_name} cannot be used: {reason}") from error
