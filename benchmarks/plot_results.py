"""Draw docs/results.svg from the README's table of KL ratios."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
TEXT_COLORS = {"Wiki": "#2a6fb0", "Code": "#e08a2e", "French": "#4d9a5b"}
ROW_PATTERN = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)× \| ([\d.]+)× \| ([\d.]+)× \|$", re.M)
BAR_HEIGHT = 0.26


def main():
    rows = ROW_PATTERN.findall((ROOT / "README.md").read_text("utf-8").replace("`", ""))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "menobit", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 1 + 0.6 * len(rows)), layout="constrained")
    for index, (name, color) in enumerate(TEXT_COLORS.items()):
        positions = [row_index + (index - 1) * BAR_HEIGHT for row_index in range(len(rows))]
        ratios = [float(row[2 + index]) for row in rows]
        bars = axes.barh(positions, ratios, BAR_HEIGHT, color=color, label=name)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{model}\nagainst {tool}" for model, tool, *_ in rows])
    axes.set(xlim=(0, 1), xlabel="menobit's KL ÷ the baseline's, at equal size")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/results.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
