// Takes the user's files to the server, to be checked or uploaded.
import { html, replace } from "./dom.js";
import { reportView } from "./report.js";
import { adminPath, sendModel } from "./server.js";
import { button, field, filePicker, note, problem } from "./widgets.js";

const ROLLOUTS = {
  "": "Replace it at once",
  canary: "Try this as a canary",
  shadow: "Try this as a shadow",
};

export function addView() {
  const picker = filePicker(
    "Drop or choose an .onnx file",
    "With any external data, config.pbtxt, labels and tokenizer files",
    { multiple: true, required: true },
  );
  const name = html("input", {
    required: true,
    maxlength: 255,
    autocomplete: "off",
    input: () => (name.dataset.typed = name.value),
  });
  const rollout = html(
    "select",
    { change: showShare },
    Object.entries(ROLLOUTS).map(([value, text]) => html("option", { value }, text)),
  );
  const share = html("input", { type: "number", min: 1, max: 99, value: 10, required: true });
  const shareField = field("Percent of traffic", share);
  const progress = html("progress", { "aria-label": "Sent so far", hidden: true });
  const [status, report] = [
    html("span", { class: "unseen", role: "status" }),
    html("section", { class: "card stack report", "aria-label": "Report" }),
  ];

  const mainFile = () =>
    [...picker.input.files].find((file) => /\.onnx$/i.test(file.name)) ?? picker.input.files[0];

  function showShare() {
    shareField.hidden = share.disabled = rollout.value !== "canary";
  }

  // Once all is sent, the bar has no value while the server checks the model.
  function showProgress(sent) {
    if (sent < 1) progress.value = sent;
    else progress.removeAttribute("value");
  }

  async function sendFiles(path) {
    if (!progress.hidden) return;
    const [body, model] = [new FormData(), mainFile()];
    for (const file of picker.input.files) body.append("file", file);
    progress.hidden = false;
    replace(report);
    replace(status);
    try {
      const result = await sendModel(path, body, showProgress);
      // A file too large to read here still gets its report, without the drawings.
      const bytes = result.findings.length ? await model.arrayBuffer().catch(() => []) : [];
      replace(report, reportView(model.name, result, new Uint8Array(bytes)));
      replace(status, report.querySelector("h2").textContent);
    } catch (error) {
      replace(report, problem(error));
    }
    progress.hidden = true;
  }

  const check = () => picker.input.reportValidity() && sendFiles("onnxd/v1/check");

  function submit(event) {
    event.preventDefault();
    sendFiles(
      adminPath(name.value) +
        { "": "", canary: `?canary=${share.valueAsNumber}`, shadow: "?shadow" }[rollout.value],
    );
  }

  picker.input.addEventListener("change", (event) => {
    if (mainFile() && !name.dataset.typed) name.value = mainFile().name.replace(/\.onnx$/i, "");
    if (event.detail === "dropped") check();
  });
  showShare();

  const form = html(
    "form",
    { class: "card stack", submit },
    picker.element,
    html(
      "div",
      { class: "record" },
      field("Name", name),
      field("If a version is being served", rollout),
      shareField,
    ),
    html(
      "div",
      { class: "row" },
      html("button", { class: "primary" }, "Upload"),
      button("Check only", check),
      progress,
      status,
    ),
  );
  const title = html(
    "div",
    {},
    html("h1", { tabindex: -1 }, "Add a model"),
    note("It is checked first. If it cannot run, every cause is named and nothing is stored."),
  );
  return {
    element: html("div", { class: "stack" }, title, form, report),
    title: "Add a model",
    async refresh() {},
  };
}
