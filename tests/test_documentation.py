"""The documentation's examples run, its links resolve, and it names the whole public interface."""

import argparse
import inspect
import re
import shlex
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
from simulated_mps import simulate_mps
from tiny_tasks import save_audio, save_task_model

import menobit
from menobit.cli.arguments import create_parser
from menobit.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
MODEL_NAMES = ("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def list_examples(page, language):
    return [code for name, code in FENCED_BLOCK.findall(PAGES[page]) if name == language]


def list_shell_commands():
    scripts = (code.replace("\\\n", "") for page in PAGES for code in list_examples(page, "sh"))
    return [shlex.split(line, comments=True) for code in scripts for line in code.splitlines()]


def list_menobit_arguments():
    commands = (words for words in list_shell_commands() if "menobit" in words)
    return [words[words.index("menobit") + 1 :] for words in commands]


def list_anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", FENCED_BLOCK.sub("", PAGES[page]), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_flags(parser):
    flags = [flag for action in parser._actions for flag in action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            flags += [flag for command in action.choices.values() for flag in list_flags(command)]
    return flags


def list_undocumented(names):
    manual = "\n".join(text for page, text in PAGES.items() if page != "CHANGELOG.md")
    code_spans = re.findall(r"```.+?```|`[^`]+`", manual, re.DOTALL)
    return sorted(set(names) - set(re.findall(r"[\w-]+", " ".join(code_spans))))


@pytest.fixture(scope="module")
def task_examples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    save_task_model(directory / "sentence-transformers/all-MiniLM-L6-v2", "BertModel", "mean")
    save_task_model(directory / "openai/whisper-tiny", "WhisperForConditionalGeneration")
    save_audio(directory / "recordings")
    return directory


@pytest.fixture
def example_directory(tiny_model, task_examples, tmp_path, monkeypatch):
    """Change to a directory in which each of `MODEL_NAMES` is the path of a tiny model."""
    for name in MODEL_NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(tiny_model())
    for path in task_examples.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page, "python")])
def test_python_examples_run(page):
    namespace = {}  # a page's examples run in order, and share their variables
    for index, code in enumerate(list_examples(page, "python")):
        exec(compile(code, f"{page}, example {index}", "exec"), namespace)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("arguments", list_menobit_arguments(), ids=" ".join)
def test_menobit_commands_parse_and_plan(arguments, monkeypatch):
    options = create_parser().parse_args(arguments)
    if options.command == "quantize" and not options.template:
        monkeypatch.setattr(signal, "signal", lambda *_: None)  # keep pytest's SIGTERM handler
        with simulate_mps() if options.device == "mps" else nullcontext():
            assert main([*arguments, "--dry-run"]) == 0


def test_named_scripts_exist():
    pattern = r"(?<![\w/])(?:benchmarks|examples|tests)/[\w/]+\.py"
    scripts = {script for text in PAGES.values() for script in re.findall(pattern, text)}
    assert scripts
    assert [script for script in scripts if not (ROOT / script).is_file()] == []


def test_architecture_names_existing_modules():
    modules = [path.as_posix() for path in (*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/*.py"))]
    names = re.findall(r"`([\w/]+\.py)`", PAGES["docs/architecture.md"])
    assert [name for name in names if not any(m.endswith(f"/{name}") for m in modules)] == []


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED_BLOCK.sub("", PAGES[page])):
        name, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target.relative_to(ROOT).as_posix()), link


def test_every_flag_is_documented():
    assert list_undocumented(set(list_flags(create_parser())) - {"-h", "--help"}) == []


def test_every_public_name_and_keyword_is_documented():
    names = re.findall(r" as (\w+)$", Path(menobit.__file__).read_text("utf-8"), re.MULTILINE)
    keywords = [
        parameter.name
        for name in names
        if inspect.isfunction(function := getattr(menobit, name))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    # A keyword that mirrors a flag is documented by that flag.
    flags = {flag.removeprefix("--").replace("-", "_") for flag in list_flags(create_parser())}
    assert keywords
    assert list_undocumented([*names, *(set(keywords) - flags)]) == []
