"""An argument parser that rejects what argparse would discard: a repeated or an empty value."""

from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import Any, override

_SEEN_ATTRIBUTE = "_seen_destinations"


class StrictParser(ArgumentParser):
    """A parser whose default action, which its groups and subparsers inherit, is `StoreOnce`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in (None, "store"):
            self.register("action", name, StoreOnce)

    @override
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        namespace, extras = super().parse_known_args(args, namespace)
        vars(namespace).pop(_SEEN_ATTRIBUTE, None)
        return namespace, extras


class StoreOnce(Action):
    """Stores one non-empty value. `repeat_hint` is added to the error for a second occurrence."""

    def __init__(self, repeat_hint: str = "", **options: Any) -> None:
        super().__init__(**options)
        self._repeat_hint = repeat_hint

    @override
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: Any = None
    ) -> None:
        _record_occurrence(self, namespace, self._repeat_hint)
        if values == "":  # usually an unset shell variable, which would select the default
            raise ArgumentError(self, "the value is empty")
        setattr(namespace, self.dest, values)


class BooleanOnce(BooleanOptionalAction):
    """Accepts `--flag` or `--no-flag`, at most once."""

    @override
    def __call__(self, parser: Any, namespace: Namespace, *args: Any, **kwargs: Any) -> None:
        _record_occurrence(self, namespace)
        super().__call__(parser, namespace, *args, **kwargs)


def _record_occurrence(action: Action, namespace: Namespace, repeat_hint: str = "") -> None:
    seen = vars(namespace).setdefault(_SEEN_ATTRIBUTE, set())
    if action.dest in seen:
        raise ArgumentError(action, f"may be given only once. {repeat_hint}".strip())
    seen.add(action.dest)
