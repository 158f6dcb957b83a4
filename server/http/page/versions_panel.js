// A model's stored versions, with rollback and the findings of their last loads.
import { access, isFailed, isOnDemand } from "./catalog.js";
import { html } from "./dom.js";
import { counted, date, NONE, scaled, sentence } from "./format.js";
import { findingText } from "./report.js";
import { badge, button, note, table } from "./widgets.js";

const MOST_FINDINGS = 50;
const COLUMNS = [
  ["Version"],
  ["State"],
  ["Size", "number wide"],
  ["Written", "number wide"],
  ["SHA-256", "number wider"],
  [html("span", { class: "unseen" }, "Action"), "action"],
];

function badges(entry) {
  const isLoaded = entry.state === "READY";
  const idle = isOnDemand(entry)
    ? "On demand"
    : isLoaded
      ? "Loaded"
      : entry.state === "LOADING"
        ? "Loading"
        : "Stored";
  const role = entry.active
    ? badge("Active", "good")
    : entry.trial && badge(sentence(entry.trial.kind), "accent");
  const failed = isFailed(entry) && badge(isLoaded ? "Reload failed" : "Failed", "error");
  return html(
    "div",
    { class: "row tight" },
    role,
    failed,
    !role && !failed && badge(idle),
    entry.pinned && badge("Pinned"),
  );
}

// A trial has buttons of its own.
function action(entry, model, change) {
  const { version } = entry;
  if (access.refusal || model.trial) return null;
  if (entry.pinned)
    return button("Unpin", () => change("rollback", { unpin: true }), { class: "small" });
  if (!version || entry.active || isFailed(entry) || entry.state === "LOADING") return null;
  return button("Serve", () => change("rollback", { version }), {
    class: "small",
    "aria-label": `Serve version ${version}`,
  });
}

function findingsOf(entry) {
  const { version, findings, reason } = entry;
  if (!findings.length && !isFailed(entry)) return null;
  const subject = version ? `Version ${version}` : "The model";
  const title = isFailed(entry)
    ? `${subject} did not load`
    : `${subject} has ${counted(findings.length, "warning")}`;
  const shown = findings
    .slice(0, MOST_FINDINGS)
    .map((finding) => html("div", { class: `finding ${finding.severity}` }, findingText(finding)));
  const rest =
    findings.length > MOST_FINDINGS &&
    note(`onnxd check lists the other ${findings.length - MOST_FINDINGS}.`);
  return html(
    "details",
    { "data-key": version, open: isFailed(entry) },
    html("summary", {}, title),
    shown.length ? shown : note(reason),
    rest,
  );
}

// `change(verb, request)` makes the admin call.
export function versionsPanel(model, change) {
  const versions = model.versions.toReversed();
  const row = (entry) => ({
    key: entry.version,
    cells: [
      entry.version || NONE,
      badges(entry),
      entry.bytes ? scaled(entry.bytes, "B") : NONE,
      date(entry.modified),
      entry.sha256 ? html("code", {}, entry.sha256.slice(0, 12)) : NONE,
      action(entry, model, change),
    ],
  });
  return [table("Versions", COLUMNS, versions.map(row)), versions.map(findingsOf)];
}
