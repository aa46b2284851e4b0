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

// Makes `node` read as `wanted` by changing only what differs, which keeps scroll, focus and selection.
function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  // A button is replaced when it comes to mean another campaign, so that no click can cancel the wrong one.
  if (node.dataset.cancel !== wanted.dataset.cancel) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const [old, fresh] = [[...node.childNodes], [...wanted.childNodes]];
  old.slice(fresh.length).forEach((child) => child.remove());
  fresh.forEach((child, index) => (old[index] ? patch(old[index], child) : node.append(child)));
}

async function follow(element) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const html = document.hidden ? null : await fetched(element.dataset.live);
    if (html) patch(element, Object.assign(element.cloneNode(), { innerHTML: html }));
    if (element.querySelector("[data-ended]")) return location.reload();
  }
}

async function showCell(cell) {
  const picker = one("#picker");
  picker.value = cell;
  const html = picker.dataset.cells ? await fetched(picker.dataset.cells + cell) : one(`#panel-${cell}`)?.innerHTML;
  if ((picker.value || cell) !== cell) return;
  fill(one("#panel"), html || '<p class="alert error">This cell could not be loaded. Reload the page to try again.</p>');
}

async function cancel(campaign) {
  const request = { method: "POST", headers: { "X-Quintain": "1" } };
  const response = await fetch(`/campaigns/${campaign}/cancel`, request).catch(() => null);
  if (response?.ok) return location.reload();
  const cause = response ? `the dashboard answered ${response.status} ${response.statusText}` : "the dashboard does not answer";
  Object.assign(one("#failure"), {
    textContent: `${campaign} was not cancelled: ${cause}. "quintain cancel ${campaign}" also stops it.`,
    hidden: false,
  }).scrollIntoView({ block: "nearest" });
}

// The two campaigns to compare may be on different pages of the list.
function rememberPicks(form) {
  const picked = (side) => sessionStorage.getItem(`compare-${side}`) ?? "";
  const show = () => {
    one("#picked").textContent = ["a", "b"].filter(picked).map((side) => `${side.toUpperCase()} is ${picked(side)}`).join(", ");
  };
  for (const input of form.querySelectorAll("input")) input.checked = input.value === picked(input.name);
  form.addEventListener("change", ({ target }) => {
    sessionStorage.setItem(`compare-${target.name}`, target.value);
    show();
  });
  form.addEventListener("formdata", ({ formData }) => ["a", "b"].forEach((side) => formData.set(side, picked(side))));
  show();
}

async function goToCell() {
  const cell = location.hash.match(/^#cell-(\d+)$/)?.[1];
  if (!cell || !one("#picker")) return;
  await showCell(cell);
  one("#cell").scrollIntoView();
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("a")?.href === location.href) goToCell();
  target.closest(".strip")?.classList.toggle("enlarged");
  const campaign = target.dataset?.cancel;
  if (campaign && confirm(`Cancel ${campaign}? What has finished is kept.`)) cancel(campaign);
});
document.addEventListener("keydown", ({ key, target }) => key === "Enter" && target.matches(".strip figure") && target.click());
// A chart is as wide as the screen was when it was drawn, and paper is narrower.
matchMedia("print").addEventListener("change", () => {
  document.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.relayout(chart, { autosize: true }));
});
if (one("#picks")) rememberPicks(one("#picks"));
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
