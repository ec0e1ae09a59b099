// Users' names and values reach the page through textContent alone.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

// A plot is drawn when it nears the window, so that a long report opens at once.
const drawings = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    drawings.get(target)();
  }
}, { rootMargin: "300px" });

document.querySelectorAll(".plot").forEach((plot, index) => {
  const menu = plot.parentElement.querySelector("select");
  const draw = () => {
    const figure = data.figures[index][menu ? menu.selectedIndex : 0];
    plot.style.height = `${figure.layout.height || 420}px`;
    const traces = figure.data.map((trace) => (trace.hoverinfo === "text"
      ? { ...trace, text: trace.text.map((place) => data.hovers[place]) } : trace));
    Plotly.newPlot(plot, traces, figure.layout, { responsive: true, displaylogo: false })
      .then(() => plot.classList.add("drawn"));
  };
  menu?.addEventListener("change", draw);
  drawings.set(plot, draw);
  watcher.observe(plot);
});

const PAGE = 25;
const table = document.querySelector("table");
const [previous, next] = document.querySelectorAll("nav button");
let first = 0;

function showRows() {
  const body = table.tBodies[0];
  body.replaceChildren();
  for (const values of data.rows.slice(first, first + PAGE)) {
    const row = body.insertRow();
    for (const value of values) {
      const cell = row.insertCell();
      const inexact = typeof value === "number" && !Number.isSafeInteger(value);
      cell.textContent = inexact ? Number(value.toPrecision(5)) : value ?? "";
      cell.title = value ?? "";
    }
  }
  const last = Math.min(first + PAGE, data.rows.length);
  document.querySelector("nav span").textContent =
    `${Math.min(first + 1, last)} to ${last} of ${data.rows.length}`;
  previous.disabled = first === 0;
  next.disabled = last === data.rows.length;
}

function compare(a, b, sign) {
  const kind = (value) => (value === null ? 2 : typeof value === "number" ? 0 : 1);
  return kind(a) - kind(b) || sign * (a < b ? -1 : a > b ? 1 : 0);
}

const headers = [...table.querySelectorAll("th")];
headers.forEach((header, column) => header.addEventListener("click", () => {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  data.rows.sort((a, b) => compare(a[column], b[column], sign));
  first = 0;
  showRows();
}));
previous.addEventListener("click", () => { first -= PAGE; showRows(); });
next.addEventListener("click", () => { first += PAGE; showRows(); });
showRows();
