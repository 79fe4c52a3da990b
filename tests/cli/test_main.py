import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import menobit
from menobit.cli.main import main
from menobit.infra.process_group import ProcessGroup
from menobit.models.loading.reader import PretrainedModelReader

ROOT = Path(__file__).parents[2]
# Rich markup, an emoji code, control characters, and more columns than a terminal has.
LAYER_NAME = "[/red]:smile:\x1b[2J\r\n" + "layer." * 20
LOG_LINE = r"[/red]:smile:\x1b[2J\r\n" + "layer." * 20 + ": error=0.25"


@pytest.fixture
def run_quantize(capsys, tiny_model, output):
    def run_command(*flags, model=None, status=0):
        arguments = ["quantize", model or tiny_model(), "-o", output, "--effort", "fast", *flags]
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run_command


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "menobit", "quantize", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-kl" in process.stdout
    assert "argparse" in process.stderr and "torch" not in process.stderr


def test_fast_exit_keeps_the_status_handlers_and_buffered_output():
    script = (
        "import atexit, menobit.cli.main as cli; "
        "cli.main = lambda: atexit.register(print, 'handled', end='') and 3; cli.main_and_exit()"
    )
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert (process.returncode, process.stdout, process.stderr) == (3, b"handled", b"")


def test_dry_run_prints_plan_without_reading_weights(run_quantize, output, monkeypatch):
    monkeypatch.delattr(PretrainedModelReader, "fetch_weights")
    text = run_quantize("--dry-run", "--set", "q_proj=q4_k").out
    for expected in ("Minimum size", "of memory", "of disk", "iq4_nl q4_0 q4_1", "iq4_nl replaces"):
        assert expected in text
    record = json.loads(run_quantize("--dry-run", "--json", "--size", "0.15MB").out)
    assert record["smallest_bytes"] < record["budget_bytes"] == 150_000
    assert record["budget_bytes"] == 150_000 < record["estimates"]["disk_bytes"]
    assert not list(output.parent.iterdir())


def test_summary_lists_bytes_domain_kl_and_usage(run_quantize, output):
    captured = run_quantize("--bits", "7", "--max-kl", "0.1")
    for expected in (f"{output.stat().st_size:,} bytes", "bits per weight", "code", "llama-cli -m"):
        assert expected in captured.out
    assert "Quantizing" in captured.err


def test_json_and_reports_are_written_above_max_kl(run_quantize, output):
    captured = run_quantize("--json", "--bits", "7", "--max-kl", "1e-6", status=3)
    record = json.loads(captured.out)
    assert (record["max_kl"], record["meets_max_kl"]) == (1e-6, False)
    assert captured.err.endswith("above --max-kl 1e-06.\n")
    assert "above the limit of 1e-06" in Path(f"{output}.report.html").read_text()
    assert record["bytes"] == output.stat().st_size
    assert 0 < record["domains"]["chat"]["kl"] < 0.1


def test_terminal_shows_progress_bars_with_remaining_time(run_quantize, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    captured = run_quantize()
    assert "100%" in captured.err and "left" in captured.err


@pytest.fixture
def log_during_run(monkeypatch):
    """Replace the run with one stage that logs, and then fails. Check the logger afterwards."""

    def run_all(plans, progress):
        advance, logger = progress("Stage", 2), logging.getLogger("menobit.calibration")
        advance(1)
        logger.info("%s: error=%.2f", LAYER_NAME, 0.25)
        logger.debug("debug record")
        logging.getLogger("another_library").info("foreign record")
        advance(1)
        raise menobit.MenobitError("Stopped.")

    monkeypatch.setattr(menobit, "run_all", run_all)
    yield
    logger = logging.getLogger("menobit")
    assert not any(type(handler) is not logging.NullHandler for handler in logger.handlers)
    assert (logger.level, logger.propagate) == (logging.NOTSET, True)


@pytest.mark.parametrize("flag", ["--verbose", "-v"])
def test_verbose_prints_info_records_literally(run_quantize, log_during_run, caplog, flag):
    captured = run_quantize(flag, status=1)
    assert captured.err.endswith(f"Stage...\n{LOG_LINE}\nmenobit: Stopped.\n")
    assert not captured.out and not caplog.records


def test_verbose_prints_records_above_progress_bars(run_quantize, log_during_run, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    before, after = run_quantize("-v", status=1).err.split(f"{LOG_LINE}\n")
    assert "Stage" in before and before.endswith("\r\x1b[2K")  # the bar's line is erased first
    assert "100%" in after


def test_records_are_hidden_without_verbose(run_quantize, log_during_run):
    assert "error=" not in run_quantize(status=1).err


def test_verbose_prints_no_records_on_other_ranks(run_quantize, log_during_run, monkeypatch):
    monkeypatch.setattr(ProcessGroup, "is_rank_zero", False)
    assert run_quantize("-v", status=1).err == "menobit: Stopped.\n"


def test_error_is_one_line_with_control_characters_escaped(run_quantize):
    captured = run_quantize("--calibration", "[red]\x1b[2Jx.txt", status=1)
    assert captured.err.startswith("menobit: [red]\\x1b[2Jx.txt cannot be read")
    assert captured.err.count("\n") == 1


def test_wheel_runs_outside_the_checkout(tiny_model, tmp_path, output):
    site = tmp_path / "site"
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", *install], check=True)
    script = (
        "import sys, menobit.cli.main as cli; "
        "assert cli.__file__.startswith(sys.argv[1]); sys.exit(cli.main(sys.argv[2:]))"
    )
    arguments = ["quantize", tiny_model(), "--effort", "fast", "-o", output]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(
        [sys.executable, "-c", script, site, *arguments], cwd=tmp_path, env=environment, check=True
    )
    assert output.read_bytes().startswith(b"GGUF")
