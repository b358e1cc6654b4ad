"use strict";
const COLOURS = ["#2563eb", "#ea7317", "#16a05a", "#c0399f", "#dc3545", "#0e9fb5", "#7c4ddb", "#a07d12", "#5f6b7c", "#7fb024"];
const SOFT = "#5f6b7c";
const charts = JSON.parse(document.getElementById("charts").textContent);
const hiddenStyles = new Set();
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const colour = (style) => COLOURS[style % COLOURS.length];

function axis(title, more) {
  const common = { gridcolor: "#eef1f5", linecolor: "#d5dae2", zeroline: false, automargin: true, exponentformat: "e" };
  return { title: { text: title, standoff: 8 }, ...common, ...more };
}

function scale(values, log) {
  if (!log) return { type: "linear" };
  const [low, high] = values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, 0]);
  const decades = Math.log10(high / low);
  const dtick = decades > 2.7 ? Math.ceil(decades / 8) : "D2"; // D2 adds the twos and fives.
  return { type: "log", minorloglabels: "complete", ...(decades > 0.9 && { dtick }) };
}

function curves(chart, log) {
  const data = chart.series.map((series) => ({
    x: series.x, y: series.y, name: series.name,
    mode: series.x.length < (chart.alone ? 30 : 4) ? "lines+markers" : "lines",
    line: { color: colour(series.style), width: series.x.length > 300 ? 1.2 : 2, dash: series.style < COLOURS.length ? "solid" : "dot" },
    marker: { size: series.x.length === 1 ? 8 : 5 },
    visible: !hiddenStyles.has(series.style),
    hovertemplate: "%{y:.5~g}",
  }));
  const best = { type: "line", x0: chart.best, x1: chart.best, yref: "paper", y0: 0, y1: 1, line: { color: SOFT, width: 1, dash: "dot" } };
  return [data, {
    xaxis: axis("step", { showline: true, exponentformat: "SI", hoverformat: ",d" }),
    yaxis: axis("", scale(chart.series.flatMap((series) => series.y), log)),
    hovermode: "x unified",
    showlegend: chart.alone && data.length > 1,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    shapes: chart.best ? [best] : [],
  }];
}

function parameter(chart, log) {
  const markers = {
    unranked: { symbol: "circle-open", size: 8, color: SOFT },
    ranked: { size: 9, color: COLOURS[0], opacity: 0.65 },
    best: { symbol: "star", size: 16, color: COLOURS[1], line: { color: "#fff", width: 1 } },
  };
  const data = Object.entries(markers).map(([role, marker]) => {
    const points = chart.points.filter((point) => point.role === role);
    return {
      x: points.map((point) => point.x), y: points.map((point) => point.y), text: points.map((point) => point.label),
      mode: "markers", marker, cliponaxis: false, hovertemplate: "%{text}<br>%{y:.5~g}<extra></extra>",
    };
  });
  const ticks = chart.ticks && { tickmode: "array", tickvals: chart.ticks, ticktext: chart.names };
  const across = chart.axis === "category"
    ? { range: [-0.5, chart.ticks.length - 0.5] }
    : scale(chart.points.map((point) => point.x), chart.axis === "log");
  return [data, {
    xaxis: axis("", { showline: true, ...across, ...ticks }),
    yaxis: axis(chart.metric, scale(chart.points.map((point) => point.y), log)),
    hovermode: "closest",
  }];
}

function matrix(chart) {
  // By position, so that two classes with one name, or names that look like dates, stay apart.
  const places = chart.labels.map((_, place) => place);
  const shares = chart.rows.map((row) => {
    const total = row.reduce((sum, count) => sum + count, 0);
    return row.map((count) => (total ? count / total : 0));
  });
  const text = (count) => (Number.isInteger(count) ? count.toLocaleString("en") : count.toFixed(1));
  const data = [{
    type: "heatmap", z: shares, zmin: 0, zmax: 1, showscale: false,
    xgap: places.length > 40 ? 0 : 1, ygap: places.length > 40 ? 0 : 1,
    colorscale: [[0, "#f7f9fc"], [0.02, "#dfe9fd"], [0.25, "#a3bff8"], [1, "#1d4ed8"]],
    text: chart.rows.map((row) => row.map((count) => (count ? text(count) : ""))),
    texttemplate: places.length <= 20 ? "%{text}" : "", textfont: { size: places.length <= 12 ? 12 : 9 },
    hovertext: chart.rows.map((row, y) => row.map((count, x) => `${chart.labels[y]}, predicted as ${chart.labels[x]}: ${text(count)}`)),
    hovertemplate: "%{hovertext} (%{z:.1%})<extra></extra>",
  }];
  const shown = places.filter((place) => place % Math.ceil(places.length / 30) === 0);
  const ticks = { tickvals: shown, ticktext: shown.map((place) => chart.labels[place]), showgrid: false, ticks: "", fixedrange: true };
  return [data, { xaxis: axis("predicted", ticks), yaxis: axis("true", { ...ticks, autorange: "reversed" }) }];
}

function bars(chart) {
  const places = chart.bars.map((_, place) => place);
  const each = (value) => chart.bars.map(value);
  const data = [{
    type: "bar", orientation: "h", y: places, x: each(({ values }) => values[0]), marker: { color: COLOURS[0], opacity: 0.8 },
    error_x: { array: each(({ values: [value, , high] }) => high - value), arrayminus: each(({ values: [value, low] }) => value - low), color: SOFT, thickness: 1, width: 2 },
    hovertext: each((bar) => bar.label), hovertemplate: "%{hovertext}: %{x:.4~g}<extra></extra>",
  }];
  const ticks = { tickvals: places, ticktext: each((bar) => bar.label), ticklabelstandoff: 4, showgrid: false, autorange: "reversed" };
  return [data, { xaxis: axis(chart.axis, { zeroline: true, exponentformat: "SI", minexponent: 4 }), yaxis: axis("", ticks) }];
}

function lines(chart) {
  const data = Object.entries(chart.lines).map(([name, points], style) => ({
    name, x: points.map(([x]) => x), y: points.map(([, y]) => y), mode: "lines+markers",
    line: { color: colour(style), width: 2 }, marker: { size: 5 }, hovertemplate: "%{y:.4~g}",
  }));
  const [low, high] = [data[0].x[0], data[0].x.at(-1)];
  const diagonal = { type: "line", x0: low, y0: low, x1: high, y1: high, line: { color: SOFT, width: 1, dash: "dot" } };
  return [data, {
    xaxis: axis(chart.axis, { showline: true, exponentformat: "SI", hoverformat: ".4~g" }),
    yaxis: axis(data.length > 1 ? "" : data[0].name, { exponentformat: "SI" }),
    hovermode: "x unified",
    showlegend: data.length > 1,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    shapes: chart.diagonal ? [diagonal] : [],
  }];
}

function draw(element) {
  const chart = charts[element.dataset.chart];
  const log = element.parentElement.querySelector(".log")?.checked;
  const [data, layout] = { curves, parameter, matrix, bars, lines }[chart.kind](chart, log);
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: SOFT };
  const hoverlabel = { bgcolor: "#fff", bordercolor: "#d5dae2", font: { color: "#1b2330" }, namelength: -1 };
  const common = { font, hoverlabel, showlegend: false, margin: { l: 44, r: 10, t: 14, b: 30 } };
  Plotly.react(element, data, { ...common, ...layout }, { responsive: true, displayModeBar: false, showTips: false });
}

// A chart in a hidden tab has no size yet, so it is drawn when its tab is opened.
const drawVisible = (root) => all(".chart", root).filter((element) => element.offsetParent).forEach(draw);

function sortBy(head) {
  const table = head.closest("table");
  const first = head.dataset.first || "ascending";
  const other = first === "ascending" ? "descending" : "ascending";
  const order = head.getAttribute("aria-sort") === first ? other : first;
  all("th", table).forEach((each) => each.removeAttribute("aria-sort"));
  head.setAttribute("aria-sort", order);
  const key = (row) => {
    const cell = row.cells[head.cellIndex];
    if ("value" in cell.dataset) return [0, Number(cell.dataset.value), ""];
    return [["", "-"].includes(cell.textContent) ? 2 : 1, 0, cell.textContent];
  };
  const sign = order === "ascending" ? 1 : -1;
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => [key(row), row]);
  // Missing values stay last, whichever the order.
  rows.sort(([a], [b]) => a[0] - b[0] || sign * (a[1] - b[1] || collator.compare(a[2], b[2])));
  rows.forEach(([, row]) => table.tBodies[0].append(row));
}

all(".sortable th").forEach((head) => head.addEventListener("click", () => sortBy(head)));
all(".log").forEach((box) => box.addEventListener("change", () => drawVisible(box.closest("figure"))));
all(".legend button").forEach((button, style) => {
  button.querySelector("i").style.background = colour(style);
  button.addEventListener("click", () => {
    if (!hiddenStyles.delete(style)) hiddenStyles.add(style);
    button.setAttribute("aria-pressed", !hiddenStyles.has(style));
    drawVisible(document.getElementById("curves"));
  });
});
all(".tabs button").forEach((tab, chosen, tabs) => tab.addEventListener("click", () => {
  tabs.forEach((each, place) => each.setAttribute("aria-selected", place === chosen));
  all("#runs article").forEach((article, place) => { article.hidden = place !== chosen; });
  drawVisible(document.getElementById("runs"));
}));
all(".history input").forEach((slider) => slider.addEventListener("input", () => {
  all(".frame", slider.parentElement).forEach((frame, place) => { frame.hidden = place !== slider.valueAsNumber; });
}));
// A small picture shows its pixels, and a large one is smoothed as it shrinks.
addEventListener("load", () => all(".frame img").forEach((img) => img.classList.toggle("enlarged", Math.max(img.naturalWidth, img.naturalHeight) < 440)));
all(".tree [data-open]").forEach((button) => button.addEventListener("click", () => {
  all("details", button.closest(".tree")).forEach((each, place) => { each.open = place === 0 || button.dataset.open === "true"; });
}));
drawVisible(document);
