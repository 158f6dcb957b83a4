// The list of models: their versions, rollback, and their traffic.
import { byId, counted, html, scaled, svg } from "./dom.js";
import { adminPath, call } from "./server.js";
import { tryModel } from "./try.js";

const HISTORY = 60;
// By model: the element that shows its traffic, its last totals, and its recent rates.
const traffic = new Map();
let shown = "";

function note(text, failed) {
  byId("models-note").textContent = text;
  byId("models-note").className = failed ? "error" : "faint";
}

function button(text, action) {
  const click = () => action().catch((error) => note(error.message, true));
  return html("button", { click }, text);
}

async function rollBack(name, choice) {
  const { version } = await call("POST", `${adminPath(name)}/rollback`, JSON.stringify(choice));
  await refreshModels();
  note(`${name} serves version ${version}.`);
  // The button that was pressed is gone.
  traffic.get(name)?.view.parentElement.querySelector("button")?.focus();
}

function versionRow(entry) {
  const { name, version } = entry;
  const failed = entry.reason && entry.reason !== "unloaded";
  const state = [
    entry.active ? "active" : entry.state === "UNAVAILABLE" ? "stored" : entry.state.toLowerCase(),
    entry.pinned && "pinned",
    failed ? entry.reason : entry.findings.length && counted(entry.findings.length, "warning"),
  ];
  const action = entry.pinned
    ? button("Unpin", () => rollBack(name, { unpin: true }))
    : version && !entry.active && button(`Serve version ${version}`, () => rollBack(name, { version }));
  return html(
    "tr",
    {},
    html("td", {}, version ? String(version) : "none"),
    html("td", { class: failed ? "error" : entry.active ? "runs" : "" }, state.filter(Boolean).join(", ")),
    html("td", {}, scaled(entry.bytes, "B")),
    html("td", {}, entry.modified && new Date(1000 * entry.modified).toLocaleString()),
    html("td", {}, html("code", {}, entry.sha256.slice(0, 12))),
    html("td", {}, action),
  );
}

function modelView([name, versions]) {
  if (!traffic.has(name)) traffic.set(name, { view: html("span", { class: "traffic" }), rates: [] });
  const titles = ["Version", "State", "Size", "Written", "SHA-256", "Roll back"];
  const tryIt = versions.some((entry) => entry.active) && button("Try", () => tryModel(name));
  return html(
    "div",
    { class: "model" },
    html("div", { class: "row" }, html("h3", {}, name), tryIt, traffic.get(name).view),
    html("table", {}, html("tr", {}, titles.map((title) => html("th", {}, title))), versions.reverse().map(versionRow)),
  );
}

function showTraffic(watched, statistics) {
  const total = (kind, field) => statistics.reduce((sum, each) => sum + each.inference_stats[kind][field], 0);
  const now = { time: performance.now(), count: total("success", "count"), ns: total("success", "ns") };
  const before = watched.last ?? { ...now, time: 0 };
  // A swap starts the counts again.
  const answered = Math.max(now.count - before.count, 0);
  const rate = (1000 * answered) / (now.time - before.time);
  watched.last = now;
  watched.rates = [...watched.rates, rate].slice(-HISTORY);
  const peak = Math.max(...watched.rates, 1e-9);
  const points = watched.rates.map((each, i) => [2 * (HISTORY - watched.rates.length + i), 22 - (20 * each) / peak]);
  const latency = answered ? `, ${((now.ns - before.ns) / answered / 1e6).toPrecision(3)} ms each` : "";
  watched.view.replaceChildren(
    `${now.count} answered, ${total("fail", "count")} failed; now ${rate.toFixed(1)} a second${latency}`,
    svg("svg", { width: 2 * HISTORY, height: 24, "aria-hidden": true }, svg("polyline", { points: points.join(" ") })),
  );
}

export async function refreshModels() {
  try {
    const [{ models }, statistics] = await Promise.all([call("GET", "onnxd/v1/models"), call("GET", "v2/models/stats")]);
    // Redrawing only on a change leaves the keyboard's focus where it is.
    if (JSON.stringify(models) !== shown) {
      shown = JSON.stringify(models);
      byId("models").replaceChildren(...[...Map.groupBy(models, (entry) => entry.name)].map(modelView));
      note(models.length ? "" : "There are no models yet.");
    }
    for (const [name, each] of Map.groupBy(statistics.model_stats, (entry) => entry.name)) {
      if (traffic.has(name)) showTraffic(traffic.get(name), each);
    }
    return true;
  } catch (error) {
    shown = "";
    note(error.message, true);
    return false;
  }
}
