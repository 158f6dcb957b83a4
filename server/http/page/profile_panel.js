// Where a model's time goes, by operator and by node.
import { html, replace, update } from "./dom.js";
import { counted, duration, percent, whole } from "./format.js";
import { adminPath, call } from "./server.js";
import { bar, button, note, problem, scoreList, table } from "./widgets.js";

const [MOST_REPEATS, MOST_REPEAT_MS] = [10, 2000];
const [MOST_OPERATORS, NODES_AT_ONCE] = [8, 25];
const COLUMNS = [
  ["Node"],
  ["Output", "number wider"],
  ["GFLOP/s", "number wide"],
  ["Per call", "number"],
  ["Share", "number share"],
];

const secondsOf = (nodes) => nodes.reduce((sum, node) => sum + node.seconds, 0);

function operators(nodes, total) {
  const sums = [...Map.groupBy(nodes, (node) => node.op_type)].map(([type, each]) => [
    `${type} × ${each.length}`,
    secondsOf(each) / total,
  ]);
  const largest = sums.sort((a, b) => b[1] - a[1]).slice(0, MOST_OPERATORS);
  return scoreList(largest.map(([label, share]) => [label, share, percent(share)]));
}

function nodeRow(node, total, slowest) {
  const detail = [node.place, ...node.rewrites].join(" · ");
  return [
    [html("strong", {}, node.op_type), html("div", { class: "faint fine" }, detail)],
    html("code", {}, node.output),
    node.flops && node.seconds && (node.flops / node.seconds / 1e9).toFixed(1),
    duration(node.seconds / node.calls),
    [percent(node.seconds / total), bar(node.seconds / slowest)],
  ];
}

// `trying()` gives the Try tab, if it is ready.
export function profilePanel(name, trying) {
  const path = `${adminPath(name)}/profile`;
  let [profile, nodesShown, isSending] = [null, NODES_AT_ONCE, false];
  const [status, failure, result] = [
    html("span", { class: "faint", role: "status" }),
    html("div"),
    html("div", { class: "stack" }),
  ];

  function draw() {
    const { version, recording, runs, nodes } = profile;
    const total = secondsOf(nodes) || Number.MIN_VALUE;
    const summary = runs
      ? `${counted(runs, "run")} of version ${version}, ${duration(total / runs)} each.`
      : "";
    if (!isSending) update(status, summary || (recording ? "Waiting for requests…" : ""));
    if (!runs) return update(result);
    const showMore = () => {
      nodesShown += 4 * NODES_AT_ONCE;
      draw();
    };
    const rows = nodes.slice(0, nodesShown).map((node) => nodeRow(node, total, nodes[0].seconds));
    update(
      result,
      html("h2", {}, "By operator"),
      html("div", { class: "columns" }, operators(nodes, total)),
      html("h2", {}, "By node"),
      table("Nodes, slowest first", COLUMNS, rows),
      nodes.length > nodesShown &&
        html(
          "div",
          { class: "row" },
          button("Show more", showMore),
          note(`${whole(nodesShown)} of ${whole(nodes.length)}`),
        ),
    );
  }

  // The first request plans the run, so it is left out.
  async function sendRequests() {
    const repeat = trying()?.repeat;
    if (!repeat) throw new Error("The Try tab has no request yet.");
    await repeat();
    await call(path, {});
    const end = performance.now() + MOST_REPEAT_MS;
    for (let sent = 0; sent < MOST_REPEATS && performance.now() < end; ++sent) await repeat();
  }

  const recorder = (record) => async () => {
    if (isSending) return;
    isSending = true;
    replace(failure);
    update(status, "Recording…");
    try {
      await record();
      profile = await call(path);
    } catch (error) {
      replace(failure, problem(error));
    }
    isSending = false;
    if (profile) draw();
    else update(status);
  };

  const element = html(
    "div",
    { class: "stack" },
    note(
      "Times each node, after fusion: on the request in the Try tab, or on the next 200 runs that clients cause. An ensemble's time is in its members.",
    ),
    html(
      "div",
      { class: "row" },
      button("Profile my request", recorder(sendRequests), { class: "primary" }),
      button(
        "Record live traffic",
        recorder(() => call(path, {})),
      ),
      status,
    ),
    failure,
    result,
  );

  async function refresh() {
    if (isSending || profile?.recording === false) return;
    profile = await call(path);
    draw();
  }

  return { element, refresh };
}
