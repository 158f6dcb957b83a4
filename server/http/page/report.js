// A report: the verdict, the findings by kind, the summary and the snippets.
import { html } from "./dom.js";
import { counted, scaled, sentence } from "./format.js";
import { drawAround } from "./graph.js";
import { badge, modelLink, snippet } from "./widgets.js";

const SHOWN_AT_ONCE = 3;
const TONES = { runs: "good", runs_with_warning: "warning", rejected: "error" };
const LANGUAGES = { task: "curl, for its task", python: "Python" };

function verdictText(report) {
  const errors = report.findings.filter((finding) => finding.severity === "error").length;
  if (errors) return `is rejected for ${counted(errors, "problem")}.`;
  const warnings = report.findings.length
    ? ` with ${counted(report.findings.length, "warning")}`
    : "";
  const stored = report.unchanged ? "Nothing changed: it is already" : "It is stored as";
  return `runs${warnings}.${report.version ? ` ${stored} version ${report.version}.` : ""}`;
}

export const findingText = (finding) =>
  html(
    "div",
    {},
    html("p", {}, html("code", {}, finding.place)),
    html("p", {}, finding.message),
    finding.advice && html("p", { class: "faint" }, `→ ${finding.advice}`),
  );

const findingView = (finding, model) =>
  html(
    "div",
    { class: `finding ${finding.severity}` },
    findingText(finding),
    drawAround(model, finding),
  );

function groupView(group, report, model) {
  const rest = report.findings.filter(
    (f) => f.code === group.code && f.severity === group.severity,
  );
  const list = html("div", {});
  const more = html("button", { click: () => show(10 * SHOWN_AT_ONCE) });
  const show = (count) => {
    list.append(...rest.splice(0, count).map((finding) => findingView(finding, model)));
    more.textContent = `Show more of the other ${rest.length}`;
    more.hidden = !rest.length;
  };
  show(SHOWN_AT_ONCE);
  const title = [
    badge(sentence(group.severity), group.severity),
    `${group.code}${group.count > 1 ? `, ${group.count} times` : ""}`,
  ];
  return html("div", {}, html("h3", { class: "row tight" }, title), list, more);
}

function summaryView({ summary, verdict, task }) {
  const pairs = (counts) =>
    Object.entries(counts)
      .sort((a, b) => b[1] - a[1])
      .map((pair) => pair.join(" "))
      .join(", ");
  const specs = (list) =>
    list
      .filter((spec) => !spec.has_default)
      .map((spec) => `${spec.name}: ${spec.type}`)
      .join("\n");
  const runs = verdict !== "rejected";
  const rows = {
    Task: task?.name && sentence(task.name),
    Producer: summary.producer,
    Opsets: pairs(summary.opsets),
    Inputs: specs(summary.inputs),
    Outputs: specs(summary.outputs),
    Operators: pairs(summary.operators),
    Parameters:
      runs && `${scaled(summary.parameters, "")} (${scaled(summary.parameter_bytes, "B")})`,
    Work:
      runs &&
      summary.flops &&
      `about ${scaled(summary.flops, "FLOP")} with dynamic dimensions at 1`,
    Batching:
      runs && (summary.batching.rows_independent ? "yes" : `no: ${summary.batching.obstacle}`),
  };
  const filled = Object.entries(rows).filter(([, value]) => value);
  return html(
    "dl",
    {},
    filled.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

// `snippets` are the server's, by language.
export const snippetViews = (snippets) =>
  Object.entries(snippets).map(([language, text]) =>
    snippet(LANGUAGES[language] ?? language, text),
  );

// `model` is the bytes of the .onnx file, if they are at hand.
export function reportView(subject, report, model) {
  const verdict = html("h2", { class: TONES[report.verdict] }, `${subject} ${verdictText(report)}`);
  return [
    html(
      "div",
      { class: "row spread" },
      verdict,
      report.version && html("a", { href: modelLink(report.name) }, `Open ${report.name}`),
    ),
    report.groups.map((group) => groupView(group, report, model)),
    summaryView(report),
    report.version && snippetViews(report.snippets ?? {}),
  ];
}
