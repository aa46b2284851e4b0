"use strict";

const POLL_MS = 2000;
const one = (selector) => document.querySelector(selector);

// Plotly is large, so a page is shown first, and one without charts never loads it.
let plotly;
function loadPlotly() {
  plotly ??= new Promise((resolve) => {
    if (window.Plotly) return resolve();
    document.head.append(Object.assign(document.createElement("script"), { src: "/plotly.js", onload: resolve }));
  });
  return plotly;
}

async function draw(element) {
  await loadPlotly();
  await new Promise((resolve) => setTimeout(resolve));  // Lets the page scroll between charts.
  if (!element.isConnected) return;
  const { data, layout } = JSON.parse(element.dataset.figure);
  const style = getComputedStyle(document.body);
  const line = style.getPropertyValue("--line");
  const axis = (own) => ({
    gridcolor: line, zeroline: false, automargin: true, ...own, title: { standoff: 6, ...own.title },
  });
  Plotly.newPlot(element, data, {
    font: { family: style.fontFamily, size: 12, color: style.getPropertyValue("--soft") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: true,
    legend: data.length > 6 ? {} : { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hoverlabel: { namelength: -1 },
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  }, { responsive: true, displayModeBar: false });
}

function enliven(root) {
  const two = (number) => String(number).padStart(2, "0");
  for (const element of root.querySelectorAll("time")) {
    const t = new Date(element.dateTime);
    element.title = t.toString();
    element.textContent =
      `${t.getFullYear()}-${two(t.getMonth() + 1)}-${two(t.getDate())} ${two(t.getHours())}:${two(t.getMinutes())}`;
  }
  root.querySelectorAll(".chart:not([hidden] *, .js-plotly-plot)").forEach(draw);
}

// The server's HTML, or null if it gave none.
async function fetched(address) {
  const response = await fetch(address).catch(() => null);
  one("#offline").hidden = Boolean(response?.ok);
  return response?.ok ? response.text() : null;
}

function fill(element, html) {
  element.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  element.innerHTML = html;
  enliven(element);
}

async function follow(element) {
  for (let last; ;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const html = document.hidden ? null : await fetched(element.dataset.live);
    if (html && html !== last) fill(element, (last = html));
    if (element.querySelector("[data-ended]")) return location.reload();
  }
}

async function showCell(cell) {
  const picker = one("#picker");
  picker.value = cell;
  const html = picker.dataset.cells ? await fetched(picker.dataset.cells + cell) : one(`#panel-${cell}`)?.innerHTML;
  if (html && (picker.value || cell) === cell) fill(one("#panel"), html);
}

async function goToCell() {
  const cell = location.hash.match(/^#cell-(\d+)$/)?.[1];
  if (!cell || !one("#picker")) return;
  await showCell(cell);
  one("#cell").scrollIntoView();
}

document.addEventListener("click", async ({ target }) => {
  if (target.closest("a")?.href === location.href) goToCell();
  const campaign = target.dataset?.cancel;
  if (campaign && confirm(`Cancel ${campaign}? What has finished is kept.`)) {
    await fetch(`/campaigns/${campaign}/cancel`, { method: "POST", headers: { "X-Quintain": "1" } });
    location.reload();
  }
});
one("#picker")?.addEventListener("change", ({ target }) => {
  history.replaceState(null, "", `#cell-${target.value}`);
  showCell(target.value);
});
for (const select of document.querySelectorAll(".switch")) {
  select.addEventListener("change", () => {
    select.parentElement.parentElement.querySelectorAll(".pane").forEach((pane, index) => {
      pane.hidden = index !== select.selectedIndex;
      if (!pane.hidden) enliven(pane);
    });
  });
}
addEventListener("hashchange", goToCell);
enliven(document);
document.querySelectorAll("[data-live]").forEach(follow);
goToCell();
