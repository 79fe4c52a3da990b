"""Measure the workbench's latency from a control change to the rendered result, in Chromium."""

import shutil
import statistics
import subprocess
import sys

from playwright.sync_api import sync_playwright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Returns the milliseconds until one element is rendered, and until the whole page is.
MEASURE_CHANGE_SCRIPT = """async ([name, value, elementId]) => {
    const nextFrame = () => new Promise(requestAnimationFrame), start = performance.now();
    const waitUntil = async (isDone) => {
        while (!isDone()) await nextFrame();
        return performance.now() - start;
    };
    setControl(name, value);
    form.dispatchEvent(new Event("input", { bubbles: true }));
    return [
        await waitUntil(() => !document.getElementById(elementId).classList.contains("stale")),
        await waitUntil(() => document.body.dataset.state == "ready"),
    ];
}"""
CASES = {
    "#count=4096": {
        "bits": [2, 3, 5, 6, 7, 8, 4],
        "group": [1, 4, 32, 128, 1024, 4096, 16],
        "keep": [1, 2, 3, 8, 64, 0],
        "source": ["positive", "outlier", "heavy", "pruned", "centred"],
        "rotate": ["on", ""],
        "clip": ["4σ", "3σ", "search", "none"],
    },
    "model#layer=model.layers.11.mlp.down_proj": {
        "bits": [2, 3, 5, 8, 4],
        "layer": [f"model.layers.{block}.mlp.up_proj" for block in (3, 20, 29)],
    },
}


def main():
    command = [sys.executable, "-m", "menobit", "explore", MODEL, "--no-browser"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        address = server.stdout.readline().split()[1].removesuffix("model")
        with sync_playwright() as playwright:
            flags = ["--disable-gpu", "--disable-background-networking"]
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=flags
            )
            page = browser.new_page()
            print("| View | Control | Answer, median | Slowest | With the comparisons, median |")
            for path, controls in CASES.items():
                view, element_id = (
                    ("model", "summary") if "model" in path else ("vector", "elements")
                )
                page.goto(address + path)
                page.wait_for_selector("body[data-state=ready]", timeout=600_000)
                for name, values in controls.items():
                    times = [
                        page.evaluate(MEASURE_CHANGE_SCRIPT, [name, str(value), element_id])
                        for value in values
                    ]
                    element_ms, page_ms = zip(*times, strict=True)
                    summary = (
                        statistics.median(element_ms),
                        max(element_ms),
                        statistics.median(page_ms),
                    )
                    print(f"| {view} | {name} |", *(f"{ms:,.0f} ms |" for ms in summary))
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
