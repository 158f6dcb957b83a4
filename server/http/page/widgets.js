// The parts that several views share.
import { byId, html, replace, svg } from "./dom.js";
import { percent } from "./format.js";

export const modelLink = (name, tab = "") =>
  `#/models/${encodeURIComponent(name)}${tab && `/${tab}`}`;

export const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);

export const field = (label, control) =>
  html("label", { class: "field" }, html("span", {}, label), control);

export const textArea = (text, rows, attributes = {}) =>
  html("textarea", { rows, dir: "auto", ...attributes }, text);

export const note = (...text) => html("p", { class: "faint" }, text);

export const problem = (error) =>
  html("p", { class: "notice error", role: "alert" }, error.message);

// The key tells `update` that a button with another action is another button.
export const button = (text, click, attributes = {}) =>
  html("button", { type: "button", "data-key": text, click, ...attributes }, text);

// `share` is from 0 to 1.
export const bar = (share) =>
  svg(
    "svg",
    { class: "meter", "aria-hidden": true },
    svg("rect", { width: percent(Math.min(Math.max(share, 0), 1) || 0), height: "100%", rx: 3 }),
  );

// A row for each [label, share, text].
export const scoreList = (rows) =>
  html(
    "ol",
    { class: "scores" },
    rows.map(([label, share, text]) =>
      html(
        "li",
        {},
        html("span", { dir: "auto" }, label),
        html("span", { class: "number" }, text),
        bar(share),
      ),
    ),
  );

// Each column is [title, class]. A row is its cells or, for `update`, {key, cells}.
export function table(label, columns, rows) {
  const row = (each) =>
    html(
      "tr",
      { "data-key": each.key },
      (each.cells ?? each).map((cell, i) => html("td", { class: columns[i][1] }, cell)),
    );
  const head = html(
    "tr",
    {},
    columns.map(([title, kind]) => html("th", { class: kind, scope: "col" }, title)),
  );
  return html(
    "table",
    { "aria-label": label },
    html("thead", {}, head),
    html("tbody", {}, rows.map(row)),
  );
}

// For what may be wider than a phone. The keyboard can scroll it.
export const scroller = (label, content) =>
  html("div", { class: "scroller", role: "group", "aria-label": label, tabindex: 0 }, content);

// main.js hands it the files that are dropped anywhere on the page.
export function filePicker(prompt, hint, attributes) {
  const input = html("input", { type: "file", class: "unseen", ...attributes });
  const detail = html("span", { class: "faint" }, hint);
  input.addEventListener("change", () =>
    replace(detail, [...input.files].map((file) => file.name).join(", ") || hint),
  );
  return {
    input,
    element: html("label", { class: "drop" }, input, html("strong", {}, prompt), detail),
  };
}

let toastTimer;

// Says what an action did, on the screen and to screen readers.
export function announce(text) {
  replace(byId("toast"), html("p", {}, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => replace(byId("toast")), 6000);
}

export function snippet(title, text) {
  const code = html("pre", { tabindex: 0, role: "group", "aria-label": title }, text);
  // Browsers have a clipboard only for HTTPS and localhost.
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      announce("Copied.");
    } catch {
      getSelection().selectAllChildren(code);
      announce("It is selected, for you to copy.");
    }
  };
  const head = html(
    "div",
    { class: "row spread" },
    html("h3", {}, title),
    button("Copy", copy, { class: "small", "aria-label": `Copy ${title}` }),
  );
  return html("div", { class: "snippet" }, head, code);
}
