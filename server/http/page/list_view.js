// The table of all models. It searches and sorts them all, and draws one page.
import { access, readModels, readTasks } from "./catalog.js";
import { html, update } from "./dom.js";
import { counted, date, duration, NONE, rate, scaled, sentence, whole } from "./format.js";
import { meanSeconds, TrafficMeter } from "./traffic.js";
import { badge, button, modelLink, note } from "./widgets.js";

const PAGE = 50;
// The list reads every model's folder, so the server rests 30 times as long as that took.
const [REST_PER_LISTING, MOST_REST_MS] = [30, 30000];

const { compare } = new Intl.Collator(undefined, { numeric: true });

// `of` gives what a column sorts by. Numbers start with the largest.
const COLUMNS = {
  name: {
    title: "Name",
    of: (m) => m.name,
    cell: (m) => html("a", { href: modelLink(m.name) }, m.name),
  },
  task: { title: "Task", kind: "wide", of: (m) => m.task, cell: (m) => m.task || NONE },
  state: { title: "State", of: (m) => m.state, cell: (m) => badge(m.state, m.tone) },
  version: {
    title: "Version",
    kind: "number wider",
    of: (m) => m.shown.version,
    cell: (m) => m.shown.version || NONE,
  },
  size: {
    title: "Size",
    kind: "number wide",
    of: (m) => m.shown.bytes,
    cell: (m) => (m.shown.bytes ? scaled(m.shown.bytes, "B") : NONE),
  },
  rate: {
    title: "Req/s",
    kind: "number",
    of: (m) => m.rate,
    cell: (m) => (m.rate >= 0 ? rate(m.rate) : NONE),
  },
  latency: {
    title: "Latency",
    kind: "number wide",
    of: (m) => m.latency,
    cell: (m) => duration(m.latency),
  },
  written: {
    title: "Written",
    kind: "number wider",
    of: (m) => m.shown.modified,
    cell: (m) => date(m.shown.modified),
  },
};

const isNumeric = (key) => COLUMNS[key].kind?.includes("number") ?? false;

function sorted(models, key, descending) {
  const { of } = COLUMNS[key];
  const order = isNumeric(key)
    ? (a, b) => (of(a) || 0) - (of(b) || 0)
    : (a, b) => compare(of(a), of(b));
  return models.toSorted((a, b) => (descending ? order(b, a) : order(a, b)));
}

const rowOf = (model) =>
  html(
    "tr",
    { "data-key": model.name },
    Object.values(COLUMNS).map(({ kind, cell }) => html("td", { class: kind }, cell(model))),
  );

export function listView() {
  const meter = new TrafficMeter();
  let [models, shown, listAgainAt] = [null, [], 0];
  let [sortKey, descending, page] = ["name", false, 0];

  const search = html("input", {
    type: "search",
    "aria-label": "Search models",
    placeholder: "Search by name, task or state",
    input: () => choose(0),
  });
  const [head, body, count] = [
    html("tr"),
    html("tbody"),
    html("span", { class: "faint", role: "status" }),
  ];
  const [empty, pager] = [
    html("div", { class: "empty" }),
    html("nav", { class: "row spread pager", "aria-label": "Pages of models" }),
  ];
  const element = html(
    "div",
    { class: "stack" },
    html(
      "div",
      { class: "row spread" },
      html("div", { class: "row baseline" }, html("h1", { tabindex: -1 }, "Models"), count),
      search,
    ),
    html(
      "section",
      { class: "card flush" },
      html("table", { class: "models", "aria-label": "Models" }, html("thead", {}, head), body),
      empty,
      pager,
    ),
  );

  function choose(wantedPage) {
    page = wantedPage;
    const query = new URLSearchParams({
      q: search.value,
      sort: `${descending ? "-" : ""}${sortKey}`,
    });
    history.replaceState(null, "", `#/?${query}`);
    draw();
  }

  function sortBy(key) {
    [sortKey, descending] = [key, key === sortKey ? !descending : isNumeric(key)];
    choose(0);
  }

  function drawPager(matches) {
    // `draw` keeps the page within bounds.
    const step = (text, by) =>
      button(text, () => choose(page + by), {
        class: "small",
        "aria-disabled": page + by < 0 || (page + by) * PAGE >= matches,
      });
    const range = `${whole(page * PAGE + 1)} to ${whole(Math.min((page + 1) * PAGE, matches))} of ${whole(matches)}`;
    update(pager, matches > PAGE && [step("Previous", -1), note(range), step("Next", 1)]);
  }

  function draw() {
    const heading = ([key, { title, kind }]) => {
      const order = key === sortKey && (descending ? "descending" : "ascending");
      return html(
        "th",
        { class: kind, scope: "col", "aria-sort": order },
        button(title, () => sortBy(key)),
      );
    };
    update(head, Object.entries(COLUMNS).map(heading));
    if (!models) return;
    const words = search.value.normalize().toLowerCase().split(/\s+/);
    const matches = models.filter((model) => words.every((word) => model.text.includes(word)));
    page = Math.max(Math.min(page, Math.ceil(matches.length / PAGE) - 1), 0);
    shown = sorted(matches, sortKey, descending).slice(page * PAGE, (page + 1) * PAGE);
    update(body, shown.map(rowOf));
    update(
      count,
      `${matches.length < models.length ? `${whole(matches.length)} of ` : ""}${counted(models.length, "model")}`,
    );
    const invitation = [
      note("There are no models yet."),
      html("a", { href: "#/add" }, "Add the first one"),
    ];
    update(empty, !matches.length && (models.length ? note("No model matches.") : invitation));
    drawPager(matches.length);
  }

  // Traffic does not reorder the rows while the user is at one of them.
  function drawNews() {
    const isInUse =
      body.matches(":focus-within, :hover") ||
      (!getSelection().isCollapsed && getSelection().containsNode(body, true));
    if (!isInUse || !["rate", "latency"].includes(sortKey)) return draw();
    const byName = new Map(models.map((model) => [model.name, model]));
    update(
      body,
      shown
        .map(({ name }) => byName.get(name))
        .filter(Boolean)
        .map(rowOf),
    );
  }

  async function readList() {
    const start = performance.now();
    const listed = await readModels();
    const tasks = await readTasks();
    for (const model of listed) {
      const isKnown = model.active && model.active.reason === "";
      model.task = sentence(tasks.get(model.name) ?? (isKnown ? "tensors" : ""));
      model.text = `${model.name} ${model.task} ${model.state}`.normalize().toLowerCase();
    }
    models = sorted(listed, "name");
    listAgainAt = start + Math.min(REST_PER_LISTING * (performance.now() - start), MOST_REST_MS);
  }

  const view = {
    element,
    title: "Models",
    expire: () => (listAgainAt = 0),
    at(query) {
      const [, minus, key] = (query.get("sort") ?? "").match(/^(-?)(.*)/);
      if (Object.hasOwn(COLUMNS, key))
        [search.value, sortKey, descending] = [query.get("q") ?? "", key, minus !== ""];
      view.expire();
      choose(page);
      return view;
    },
    async refresh() {
      if (performance.now() >= listAgainAt) await readList();
      const traffic = access.refusal ? null : await meter.read();
      for (const model of traffic ? models : []) {
        const { change, total } = traffic.models.get(model.name) ?? {};
        model.rate = change && change.successes / traffic.elapsed;
        model.latency = change && meanSeconds(change.successes ? change : total);
      }
      drawNews();
    },
  };
  return view;
}
