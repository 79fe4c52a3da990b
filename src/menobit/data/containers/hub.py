"""Streaming a data set from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

lazy import datasets
lazy import huggingface_hub
lazy from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT
lazy from huggingface_hub.errors import HfHubHTTPError

from menobit.data.containers.objects import open_object
from menobit.data.containers.splits import SplitRequest, select_split
from menobit.data.containers.table import Table
from menobit.errors import MenobitError


def open_hub_dataset(name: str, request: SplitRequest) -> Iterator[Table]:
    with _report_errors(f"{name} is not a local path, and cannot be read as a hub data set"):
        _check_connection(name)
        dataset = _load_split(name, request)
    for table in open_object(dataset, name):
        yield replace(table, rows=_iterate_reporting_errors(table))


def _check_connection(name: str) -> None:
    """Fail at once without a network: `datasets` retries for 25 s, even for a mistyped path."""
    with suppress(HfHubHTTPError):  # `datasets` describes these better
        huggingface_hub.dataset_info(name, timeout=HF_HUB_ETAG_TIMEOUT, expand=["sha"])


def _load_split(name: str, request: SplitRequest) -> Any:
    config, other_selectors = next(iter(request.selectors), None), request.selectors[1:]
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
    except ValueError:
        configs = datasets.get_dataset_config_names(name)
        if config in configs or (config is None and len(configs) == 1):
            raise
        if (
            config is None
            or other_selectors
            or datasets.get_dataset_default_config_name(name) is None
        ):
            raise MenobitError(
                f"{name} has the configurations {', '.join(configs[:30])}. Name one, as in "
                f"{name}:{configs[0]}."
            ) from None
        splits = datasets.load_dataset(name, streaming=True)  # the one selector is a split
    else:
        request = request._replace(selectors=other_selectors)
        name = f"{name}:{config}" if config else name
    return splits[select_split([*map(str, splits)], request, name)]


def _iterate_reporting_errors(table: Table) -> Iterator[tuple[int, Any]]:
    with _report_errors(f"Streaming {table.name} failed"):
        yield from table.rows


@contextmanager
def _report_errors(context: str) -> Iterator[None]:
    try:
        yield
    except MenobitError:
        raise
    except Exception as error:  # `datasets` passes on those of HTTP clients and of every format
        raise MenobitError(f"{context}: {error}") from None
