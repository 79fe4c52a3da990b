// Draws the Plotly figures from charts.py, resolving their CSS colour variables.

const figuresByElement = new Map();

function applyTheme({ data, layout }) {
  const axis = {
    gridcolor: "var(--line)", linecolor: "var(--line)", zeroline: false,
    fixedrange: true, exponentformat: "power",
  };
  const template = {
    layout: {
      paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "var(--muted)" },
      margin: { l: 78, r: layout.yaxis2 ? 60 : 12, t: 40, b: 44, autoexpand: false },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: { ...axis, title: { standoff: 6 } }, yaxis: { ...axis, title: { standoff: 12 } },
    },
  };
  const style = getComputedStyle(document.documentElement);
  const text = JSON.stringify({ data, layout: { ...layout, template } });
  return JSON.parse(text.replace(/var\((--[\w-]+)\)/g, (_, name) => style.getPropertyValue(name)));
}

function drawFigure(element, figure) {
  figuresByElement.set(element, figure);
  Plotly.react(element, { ...applyTheme(figure), config: { displayModeBar: false, responsive: true } });
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  figuresByElement.forEach((figure, element) => drawFigure(element, figure));
});
for (const element of document.querySelectorAll("[data-figure]")) {
  drawFigure(element, JSON.parse(element.dataset.figure));
}
