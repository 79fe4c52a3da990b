"""The pages that `quantize` and `compare` write, opened from disk in Chromium."""

import json
import shutil
import subprocess
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from jobs import load_in_transformers, load_original, run_quantization, shrink_plan
from page_layout import LAPTOP, PHONE, check_fits_phone
from tiny import CORPUS

import menobit
from menobit.cli.main import main
from menobit.report.documents import render_report
from menobit.report.saving import get_report_paths

MARKUP = "</script><b id=injected>'\"{{ 1 }}"
MODEL_NAME = "-it's $HOME & `id`"  # unquoted, a shell would expand it


class FinishedRun(NamedTuple):
    output: Path
    printed: dict
    record: dict


@pytest.fixture(scope="module")
def model_directory(tiny_model, tmp_path_factory):
    return shutil.copytree(tiny_model(), tmp_path_factory.mktemp("source") / MODEL_NAME)


@pytest.fixture(scope="module")
def gguf_run(model_directory, tmp_path_factory):
    output = tmp_path_factory.mktemp("run") / "my model.gguf"
    options = ["-o", str(output), "--effort", "fast", "--bits", "7", "--json"]
    with redirect_stdout(StringIO()) as stdout:
        assert main(["quantize", str(model_directory), *options]) == 0
    printed = json.loads(stdout.getvalue())
    record = json.loads(get_report_paths(output)[0].read_text())
    return FinishedRun(output, printed, record)


def show_html(page, html):
    """Display `html` without its scripts, since loading Plotly takes a second."""
    page.goto("about:blank")
    page.set_content(html.partition("<script>")[0])


def parse_command(page, selector):
    """Return the words that a shell makes of the command at `selector`."""
    script = f"printf '%s\\n' {page.inner_text(f'{selector} pre')}"
    return subprocess.check_output(["sh", "-c", script], text=True).splitlines()


def check_digests(page, directory):
    """Return the names of the files that coreutils verifies against the page's digests."""
    options = {"input": page.text_content("#sha256"), "cwd": directory, "text": True}
    lines = subprocess.check_output(["sha256sum", "--check", "--strict"], **options).splitlines()
    return [line.removesuffix(": OK") for line in lines]


def check_first_screen(page):
    for viewport in (LAPTOP, PHONE):
        page.set_viewport_size(viewport)
        for selector in (".verdict", "#kl-meaning", "#usage", "#smaller", "#more-faithful"):
            box = page.locator(selector).bounding_box()
            assert box["y"] + box["height"] <= viewport["height"], selector
            assert box["x"] + box["width"] <= viewport["width"], selector


def test_json_report_matches_printed_result_without_paths(gguf_run):
    output, printed, record = gguf_run
    assert printed["path"] == str(output) and record["menobit_report"] == 1
    assert record == printed | {
        "path": output.name,
        "recipe_path": Path(printed["recipe_path"]).name,
        "usage": f"llama-cli -m '{output.name}'",
    }
    assert str(output.parent) not in get_report_paths(output)[1].read_text()
    assert sum(record["damage"].values()) == pytest.approx(record["score"]["kl"])
    sizes, losses = zip(*record["other_sizes"], strict=True)
    assert [*sizes] == sorted(sizes) and [*losses] == sorted(losses, reverse=True)
    smaller_count = sum(size < record["bytes"] for size in sizes)
    assert losses[smaller_count - 1] >= record["score"]["kl"] >= losses[smaller_count + 1]


def test_html_report_shows_the_record(page, gguf_run):
    output, _, record = gguf_run
    page.goto(get_report_paths(output)[1].as_uri())
    assert f"{output.stat().st_size:,} bytes" in page.text_content("main > :first-child")
    estimated, measured = page.evaluate("document.getElementById('sizes').data")
    assert "estimated" in estimated["name"] and measured["y"] == [record["score"]["kl"]]
    cell = page.text_content("[title='model.layers.1.mlp.up_proj']")
    assert cell.split()[0] == record["formats"]["model.layers.1.mlp.up_proj.weight"]
    assert page.locator("#domains tbody th").all_text_contents() == [*record["domains"]]
    assert page.inner_text("#behavior tbody th >> nth=0") == "KL at positions 1 to 128"
    assert page.locator("#changes pre ins").count() == len(record["changes"]) > 0
    assert page.locator("#answers .answers").count() == len(record["answers"]) == 6
    assert parse_command(page, "#usage") == ["llama-cli", "-m", output.name]
    assert check_digests(page, output.parent) == [output.name]
    assert "bits=7.0" in page.inner_text("#settings")
    assert "0 is identical" in page.inner_text("#kl-meaning")
    check_first_screen(page)
    check_fits_phone(page)
    assert page.locator(".layer-map tbody tr:first-child td:visible").count() == 7

    largest_loss = max(record["damage"], key=record["damage"].get).removesuffix(".weight")
    cells = page.eval_on_selector_all(
        ".layer-map :is(p, td)",
        "cells => cells.map(cell => [getComputedStyle(cell).backgroundColor, cell.textContent])",
    )
    _, darkest_text = min(cells, key=lambda cell: float(cell[0].rstrip(")").split()[-1]))
    assert darkest_text.startswith(largest_loss)


def test_report_escapes_generated_text_and_names(page, gguf_run):
    record = deepcopy(gguf_run.record) | {"model": MARKUP, "notes": [MARKUP]}
    record["answers"][0]["candidate"] = record["changes"][0]["context"] = MARKUP
    for field in ("formats", "damage"):
        record[field][MARKUP] = record[field].pop("lm_head.weight")
        del record[field]["model.layers.1.mlp.up_proj.weight"]  # blocks may differ
    page.goto("about:blank")
    page.set_content(render_report(record))
    assert not page.locator("#injected").count() and page.text_content("body").count(MARKUP) == 7
    assert parse_command(page, "#smaller")[2] == f"./{MARKUP}"


def test_commands_have_placeholders_for_private_options(page, gguf_run):
    record = deepcopy(gguf_run.record)
    record["settings"] |= dict.fromkeys(["calibration", "column", "template", "llama_cpp"], True)
    show_html(page, render_report(record))
    words = parse_command(page, "#smaller")[-8:]
    assert words[::2] == ["--calibration", "--column", "--template", "--llama-cpp"]
    assert ", ".join(words[1::2]) in page.inner_text("#command-notes")


def test_experts_share_one_cell(page, gguf_run):
    record = deepcopy(gguf_run.record)
    for expert, format in enumerate(["q4_k", "q6_k", "q6_k"]):
        name = f"model.layers.0.mlp.experts.{expert}.up_proj.weight"
        record["formats"][name], record["damage"][name] = format, record["score"]["kl"] / 10
    show_html(page, render_report(record))
    [cell] = page.locator("[title*=experts]").all_text_contents()
    assert cell.startswith("2 q6_k, 1 q4_k 30")


@pytest.mark.parametrize(
    ("kl", "expected"),
    [(0, "Practically the same"), (0.01, "Close to"), (0.05, "Noticeably"), (0.2, "Degraded")],
)
def test_each_verdict_fits_the_first_screen(page, gguf_run, kl, expected):
    record = deepcopy(gguf_run.record) | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    scale = kl / record["score"]["kl"]
    record["other_sizes"] = [(size, scale * loss) for size, loss in record["other_sizes"]]
    record["score"] |= {"kl": kl, "kl_stderr": 0.001}  # at a limit, which adds a caveat
    record["behavior"] |= {"positions": [], "greedy_length": 0}
    for index, answer in enumerate(record["answers"]):
        answer |= {"loops": kl >= 0.2 and index < 3, "original_loops": index == 0}
    show_html(page, render_report(record | {"revision": "a" * 40}))
    assert page.inner_text(".verdict").startswith(expected)
    warnings = page.locator("#verdict .warning").all_inner_texts()
    assert ["in 2 of 6 sample answers" in warning for warning in warnings] == [True] * (kl >= 0.2)
    assert page.locator("#more-faithful pre").count() == (kl > 0)
    words = parse_command(page, "#smaller")
    assert words[2] == record["model"] and words[-2:] == ["--revision", "a" * 40]
    check_first_screen(page)


def test_suggested_sizes_stay_within_the_possible_range(page, gguf_run):
    record, (smallest, *_, largest) = deepcopy(gguf_run.record), gguf_run.record["other_sizes"]

    def show_report(size, kl):
        record.update(bytes=size, bits_per_weight=8 * size / record["parameters"])
        record["score"]["kl"] = kl
        show_html(page, render_report(record))

    show_report(*smallest)
    assert "nothing smaller" in page.inner_text("#smaller")
    show_report(round(1.02 * smallest[0]), smallest[1])
    budget = float(parse_command(page, "#smaller")[4]) * record["parameters"] / 8
    assert smallest[0] <= budget < record["bytes"]
    show_report(*largest)
    assert "no noticeable difference" in page.inner_text("#more-faithful")


def test_suggested_commands_run_and_replace_only_reports(
    page, gguf_run, model_directory, tmp_path, monkeypatch, capsys
):
    shutil.copytree(model_directory, tmp_path / MODEL_NAME)
    monkeypatch.chdir(tmp_path)
    show_html(page, get_report_paths(gguf_run.output)[1].read_text())
    assert f"the directory that holds {MODEL_NAME}" in page.inner_text("#command-notes")
    for selector, sign in (("#smaller", -1), ("#more-faithful", 1)):
        program, *arguments = parse_command(page, selector)
        output = tmp_path / arguments[arguments.index("-o") + 1]
        json_path, html_path = get_report_paths(output)
        json_path.write_text('{\n  "menobit_report": 1}')
        json_path.chmod(0o600)
        link_target = tmp_path / "linked.html"
        link_target.write_text("<!doctype html><!-- menobit -->")
        link_target.chmod(0o640)
        html_path.symlink_to(link_target)
        assert program == "menobit" and main(arguments) == 0
        record = json.loads(json_path.read_text())
        assert sign * (output.stat().st_size - gguf_run.record["bytes"]) > 0
        assert sign * (record["score"]["kl"] - gguf_run.record["score"]["kl"]) < 0
        assert html_path.readlink() == link_target and "id`" in link_target.read_text()
        assert [path.stat().st_mode & 0o777 for path in (json_path, link_target)] == [0o600, 0o640]

    # Any other file at a report's path fails the run before it starts.
    html_path.write_text("user data")
    capsys.readouterr()
    assert main([*arguments, "--overwrite"]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert html_path.read_text() == "user data"


@pytest.mark.parametrize(
    "options",
    [
        {"runtime": "vllm", "format": "int8-row", "kv_cache": "fp8", "tensor_parallel": 2},
        {"bits": 7.5, "arithmetic": "float", "reparameterize": True, "seed": 3}
        | {"overrides": {"*_proj": "int8-g32"}, "keep_stream": True, "trust_remote_code": True},
    ],
    ids=["vllm", "torch"],
)
def test_directory_report_has_usage_and_commands_with_its_options(
    page, model_directory, tmp_path, monkeypatch, options
):
    plan = menobit.plan(model_directory, tmp_path / "it's out", effort="fast", **options)
    result = menobit.run(shrink_plan(plan))
    json_path, html_path = menobit.write_report(result)
    assert html_path.parent == json_path.parent == tmp_path
    show_html(page, html_path.read_text())
    check_first_screen(page)
    assert check_digests(page, result.path) == sorted(path.name for path in result.path.iterdir())
    monkeypatch.chdir(tmp_path)
    if "runtime" in options:
        assert parse_command(page, "#usage")[:3] == ["vllm", "serve", "it's out"]
    else:
        assert page.inner_text("#usage h2") == "Run it in Python"
        exec(page.inner_text("#usage pre"), variables := {})
        assert type(variables["model"]).__name__ == "LlamaForCausalLM"

    shutil.copytree(model_directory, MODEL_NAME)
    plans = []
    monkeypatch.setattr("menobit.cli.summary.format_plan", lambda plan: plans.append(plan) or "")
    for selector in ("#smaller", "#more-faithful"):
        assert main([*parse_command(page, selector)[1:], "--dry-run"]) == 0
    smaller, more_faithful = plans
    for suggested in plans:
        assert replace(suggested.recipe, stream="") == replace(plan.recipe, stream="")
        no_goal = {"bits": None, "format": None}
        assert replace(suggested.settings, **no_goal) == replace(plan.settings, **no_goal)
    if "format" in options:
        assert smaller.max_kl > result.score.kl > more_faithful.max_kl
    else:
        assert smaller.budget < result.bytes < more_faithful.budget


def test_changed_tokens_match_transformers_and_exclude_user_text(tiny_model, tmp_path, output):
    (text_path := tmp_path / "own.txt").write_text("".join(f"{n} {CORPUS[0]}" for n in range(200)))
    result = run_quantization(tiny_model(), output, calibration=text_path, format="q4_0")
    assert "your text" in result.domains and "river rises" not in str(result.changes)
    record_text, page_text = (path.read_text() for path in menobit.write_report(result))
    assert "only an extrapolation" in page_text and "--calibration ./YOUR_DATA" in page_text
    options = {"windows": 2, "context": 32, "answers": False}
    menobit.write_comparison(
        tiny_model(),
        menobit.compare(tiny_model(), output, text=text_path, **options),
        comparison_path := tmp_path / "comparison.html",
    )
    comparison_text = comparison_path.read_text()
    assert "your own text is never quoted" in comparison_text
    for published_text in (record_text, page_text, comparison_text):
        for private_text in (
            text_path.name,
            str(tmp_path),
            str(tiny_model().parent),
            "river rises",
        ):
            assert published_text.count(private_text) == 0, private_text

    plan = menobit.plan(tiny_model(), output, effort="fast", overwrite=True)
    change = result.changes[0]
    ids = torch.tensor(plan.dataset.held_out[change.domain])
    p, q = (m(ids).logits for m in (load_original(tiny_model()), load_in_transformers(output)))
    kl = (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)
    row, index = divmod(int((kl * (p.argmax(-1) != q.argmax(-1))).argmax()), ids.shape[1])
    assert change.kl == pytest.approx(float(kl[row, index]), rel=1e-2)
    continued = plan.source.tokenizer.decode([*ids[row, : index + 1], q[row, index].argmax()])
    assert continued.endswith(change.context + change.candidate)


def test_compare_prints_table_and_writes_html(page, tiny_model, mutable_model, tmp_path, capsys):
    packed, wasteful = tmp_path / "<b id=injected>", tmp_path / "wasteful"
    for path, format in ((packed, "int3-g32"), (wasteful, "int2-g8")):
        menobit.save(menobit.quantize(load_original(mutable_model), format), path)
    html = tmp_path / "page.html"
    options = ["--context", 32, "--max-kl", 0.01, "--html", html]
    command = ["compare", tiny_model(), packed, mutable_model, wasteful, *options]
    assert main([*map(str, command)]) == 3
    printed, errors = capsys.readouterr()
    failures = [line for line in errors.splitlines() if line.endswith("above --max-kl 0.01.")]
    assert len(failures) == 2 and str(packed) in failures[0] and str(wasteful) in failures[1]
    assert all(phrase in printed for phrase in ("99th percentile", "Other languages", " ± "))

    page.goto(html.as_uri())
    names = page.locator("#ranking tbody th").all_text_contents()
    assert names == [f"1. {packed.name}", f"2. {mutable_model.name}", "3. wasteful"]
    assert page.inner_text(".verdict").endswith(names[1])
    assert page.inner_text(".best th") == names[1]
    assert page.locator(".dominated").all_inner_texts() == [
        "Candidate 1 has a lower KL than candidate 3, and is no larger."
    ]
    assert page.inner_text("#candidate-2 > p >> nth=0").startswith("Practically the same")
    assert page.inner_text("#candidate-3 > p >> nth=0").startswith("Degraded")
    assert page.get_by_text("above the limit of 0.01").count() == 2
    check_fits_phone(page)
    box = page.locator("#kl-meaning").bounding_box()
    assert box["y"] + box["height"] <= PHONE["height"]
    assert not page.locator("#injected").count()
    assert not any(
        str(path.parent) in html.read_text() for path in (packed, mutable_model, tiny_model())
    )
    assert page.text_content("#candidate-1 > .scrollable tbody tr:last-child th") == "all"
    [trace] = page.evaluate("document.getElementById('sizes').data")
    assert f"{trace['y'][0]:.4f}" in printed and trace["y"][0] > 0.01 > trace["y"][1]
    assert main([*map(str, command[:-1]), str(mutable_model / "config.json")]) == 1
    assert "is not a menobit report" in capsys.readouterr().err
