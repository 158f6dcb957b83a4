// One model: its traffic, its canary or shadow, and the tabs.
import { activityStrip } from "./activity.js";
import { callPanel } from "./call_panel.js";
import { access, isOnDemand, readModels } from "./catalog.js";
import { describe } from "./description.js";
import { html, replace, update } from "./dom.js";
import { scaled, sentence } from "./format.js";
import { profilePanel } from "./profile_panel.js";
import { adminPath, call } from "./server.js";
import { trialCard } from "./trial.js";
import { tryPanel } from "./try_panel.js";
import { versionsPanel } from "./versions_panel.js";
import { announce, badge, button, modelLink, note, problem } from "./widgets.js";

const TABS = { try: "Try", profile: "Profile", versions: "Versions", call: "Call it" };

export function modelView(name) {
  // `described` is the version that `description` was last asked for.
  let [model, tab, description, described, trying] = [null, "try", null, "", null];

  const [heading, facts, failure] = [
    html("h1", { tabindex: -1 }, name),
    html("div", { class: "row" }),
    html("div"),
  ];
  const [trial, tabs] = [
    html("div"),
    html("nav", { class: "tabs", "aria-label": "About this model" }),
  ];
  const activity = activityStrip(name);
  const profile = profilePanel(name, () => trying);
  const panels = {
    try: html("div"),
    profile: profile.element,
    versions: html("div", { class: "stack" }),
    call: html("div"),
  };
  const card = html("section", { class: "card", hidden: true }, tabs, Object.values(panels));
  const element = html(
    "div",
    { class: "stack" },
    html("div", { class: "row title" }, heading, facts),
    failure,
    activity.element,
    trial,
    card,
  );

  // `verb` is "rollback" or "promote".
  async function change(verb, request) {
    try {
      const { version } = await call(`${adminPath(name)}/${verb}`, request);
      replace(failure);
      await view.refresh();
      announce(`${name} serves version ${version}.`);
      // The button that was pressed is gone.
      if (document.activeElement === document.body) tabs.querySelector("[aria-current]").focus();
    } catch (error) {
      replace(failure, problem(error));
    }
  }

  function showInstead(content) {
    trying?.close();
    [description, trying] = [null, null];
    for (const panel of [panels.try, panels.call])
      update(panel, html("div", { class: "empty", "data-key": "instead" }, content()));
  }

  // A new version with the same tensors and task leaves the user's input as it is.
  async function readDescription(wanted) {
    described = wanted;
    if (!panels.try.hasChildNodes()) showInstead(() => note("Loading…"));
    try {
      const read = await describe(name, model.active.version);
      if (described !== wanted) return;
      if (read.signature !== description?.signature) {
        trying?.close();
        trying = tryPanel(read);
        replace(panels.try, trying.element);
      }
      description = read;
      replace(panels.call, callPanel(read));
      draw();
    } catch (error) {
      if (described !== wanted) return;
      if (!description) showInstead(() => [problem(error), button("Try again", load)]);
      // The next poll asks again after a fault that may pass, but never for a load.
      const mayPass = !error.status || error.status >= 500;
      if (mayPass && model?.active && !isOnDemand(model.active)) described = "";
    }
  }

  const identity = () => [model.active.version, model.active.modified, access.refusal].join();

  async function load() {
    showInstead(() => note("Loading…"));
    await readDescription(identity());
    tabs.querySelector("[aria-current]").focus();
  }

  // Asking for its tensors would load a model on demand and may evict others, so the user decides.
  function followActiveVersion() {
    if (!model.active) {
      described = "";
      showInstead(() => [
        note("No version is being served."),
        html("a", { href: modelLink(name, "versions") }, "See its versions"),
      ]);
    } else if (described !== identity() && !isOnDemand(model.active)) {
      readDescription(identity());
    } else if (described !== identity() && !description) {
      showInstead(() => [
        note("This model is not in memory. It loads on demand."),
        button("Load it", load, { class: "primary" }),
      ]);
    }
  }

  function draw() {
    const link = ([key, title]) =>
      html("a", { href: modelLink(name, key), "aria-current": key === tab && "page" }, title);
    update(tabs, Object.entries(TABS).map(link));
    for (const [key, panel] of Object.entries(panels)) panel.hidden = key !== tab;
    card.hidden = !model;
    activity.element.hidden = !model?.active || access.refusal !== "";
    update(trial, model?.trial && trialCard(model.trial, change));
    if (!model) return;
    const { version, bytes } = model.shown;
    const about = [
      description?.task && sentence(description.task),
      version && `Version ${version}`,
      bytes && scaled(bytes, "B"),
    ];
    update(facts, badge(model.state, model.tone), note(about.filter(Boolean).join(" · ")));
    update(panels.versions, versionsPanel(model, change));
  }

  const view = {
    element,
    title: name,
    at(wanted) {
      tab = Object.hasOwn(TABS, wanted) ? wanted : "try";
      draw();
      return view;
    },
    close: () => trying?.close(),
    async refresh() {
      [model] = await readModels(name);
      draw();
      if (!model) return update(facts, note("The server has no model of this name."));
      followActiveVersion();
      if (!model.active || access.refusal) return;
      await activity.refresh();
      if (tab === "profile") await profile.refresh();
    },
  };
  return view;
}
