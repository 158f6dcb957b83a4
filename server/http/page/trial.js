// A canary or a shadow, beside the version that it would replace.
import { html } from "./dom.js";
import { counted, duration, NONE, percent, whole } from "./format.js";
import { button, note, table } from "./widgets.js";

function comparison({ kind, percent: share, active, candidate }) {
  const both = (text) => [active, candidate].map(text);
  const failed = ({ failures, requests }) =>
    failures
      ? html("span", { class: "error" }, `${whole(failures)} (${percent(failures / requests)})`)
      : "0";
  const columns = [
    ["Measure"],
    [`Active, v${active.version}`, "number"],
    [`${kind === "canary" ? "Canary" : "Shadow"}, v${candidate.version}`, "number"],
  ];
  return table("The two versions", columns, [
    ["Traffic", ...(kind === "canary" ? [`${100 - share}%`, `${share}%`] : ["100%", "Copies"])],
    ["Requests", ...both(({ requests }) => whole(requests))],
    ["Failed", ...both(failed)],
    ["Mean latency", ...both(({ mean_seconds }) => (mean_seconds ? duration(mean_seconds) : NONE))],
  ]);
}

function differences({ mismatches, dropped, outputs, last_error, active }) {
  const verdict = `Outputs differed in ${whole(mismatches)} of ${counted(active.requests, "request")}.`;
  const output = ({ name, count, example }) =>
    note(html("code", {}, name), ` differed in ${whole(count)}. In the latest: ${example}`);
  return [
    html(
      "p",
      { class: mismatches ? "warning" : "" },
      verdict,
      dropped && ` ${whole(dropped)} more were not compared.`,
    ),
    outputs.map(output),
    last_error && html("p", { class: "error" }, `Its latest error: ${last_error}`),
  ];
}

// `change(verb, request)` makes the admin call.
export function trialCard(trial, change) {
  const [from, to] = [trial.active.version, trial.candidate.version];
  const actions = html(
    "div",
    { class: "row" },
    button(`Promote version ${to}`, () => change("promote", {}), { class: "primary" }),
    button(`Roll back to version ${from}`, () => change("rollback", { version: from })),
  );
  const summary =
    trial.kind === "canary"
      ? `It answers ${trial.percent}% of the requests that name no version.`
      : differences(trial);
  return html(
    "section",
    { class: "card split", "aria-label": "Trial" },
    html(
      "div",
      { class: "stack tight" },
      html("h2", {}, `Version ${to} is a ${trial.kind}`),
      trial.kind === "canary" ? note(summary) : summary,
      actions,
    ),
    comparison(trial),
  );
}
