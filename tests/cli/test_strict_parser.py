import argparse

import pytest

from menobit.cli.arguments import create_parser

REQUIRED_ARGUMENTS = {
    "quantize": ["model", "-o", "out"],
    "compare": ["model", "candidate"],
    "inspect": ["path"],
    "explore": [],
}
REPEATABLE = {"--size", "--set", "--calibration", "--text", "--column"}


def get_error(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        create_parser().parse_args(arguments)
    return capsys.readouterr().err.splitlines()[-1]


def test_repeated_single_valued_option_is_rejected(capsys):
    [commands] = [a for a in create_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    options = [
        (command, action.option_strings, next(iter(action.choices or ["1"])))
        for command, subparser in commands.choices.items()
        for action in subparser._actions
        if action.option_strings
        and action.nargs != 0
        and action.option_strings[0] not in REPEATABLE
    ]
    assert {command for command, _, _ in options} == REQUIRED_ARGUMENTS.keys()
    for command, names, value in options:
        repeated = [names[0], value, f"{names[-1]}={value}"]
        error = get_error(capsys, command, *REQUIRED_ARGUMENTS[command], *repeated)
        assert f"{names[-1]}: may be given only once" in error


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("quantize", ["--bits", "3", "--bits", "4"], "repeat --size"),
        ("quantize", ["--reparameterize", "--no-reparameterize"], "only once"),
        ("compare", ["--no-answers", "--answers"], "only once"),
        ("quantize", ["--recipe", ""], "--recipe: the value is empty"),
    ],
)
def test_error_names_the_cause(capsys, command, flags, message):
    assert message in get_error(capsys, command, *REQUIRED_ARGUMENTS[command], *flags)


@pytest.mark.parametrize(("command", "name"), [("quantize", "calibration"), ("compare", "text")])
def test_repeatable_option_keeps_all_values_and_parser_is_reusable(command, name):
    arguments = [command, *REQUIRED_ARGUMENTS[command], "--device", "cpu"]
    arguments += [f"--{name}", "a", f"--{name}", "b"]
    parser = create_parser()
    first, second = (vars(parser.parse_args(arguments)) for _ in range(2))
    assert first == second and first[name] == ["a", "b"]
    assert not any(key.startswith("_") for key in first)
