// The frame of most ways to try a model: inputs on one side, the answer or the error on the other.
import { html, replace } from "./dom.js";
import { duration } from "./format.js";
import { filePicker, note, problem } from "./widgets.js";

// `request(signal)` calls the server with what the fields hold now, and `show` turns its result into
// elements. A new request cancels the last one.
export function tryForm({ fields, action, hint, request, show, stacked = false }) {
  let running = new AbortController();
  const status = html("span", { class: "faint", role: "status" });
  const answer = html(
    "section",
    { class: "answer stack", "aria-label": "Answer" },
    html("div", { class: "empty" }, note(hint)),
  );

  async function submit(event) {
    event.preventDefault();
    running.abort();
    const [{ signal }, start] = [(running = new AbortController()), performance.now()];
    replace(status, "Running…");
    answer.ariaBusy = true;
    try {
      const result = await request(signal);
      const seconds = (performance.now() - start) / 1000;
      const shown = await show(result);
      if (signal.aborted) return;
      replace(answer, shown);
      replace(status, `Answered in ${duration(seconds)}`);
    } catch (error) {
      if (signal.aborted) return;
      replace(answer, problem(error));
      replace(status);
    }
    answer.ariaBusy = false;
  }

  const keydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(event);
  const form = html(
    "form",
    { class: "stack", submit, keydown },
    fields,
    html("div", { class: "row" }, html("button", { class: "primary" }, action), status),
  );
  return {
    form,
    element: html("div", { class: stacked ? "stack" : "split" }, form, answer),
    repeat: () => request(),
    close: () => running.abort(),
  };
}

// A tryForm for one file, which is sent as soon as it is chosen. `request` gets the file first, and
// `show` gets it second.
export function tryFile({ noun, formats, accept, request, show, ...rest }) {
  const picker = filePicker(`Drop or choose ${noun}`, formats, { accept });
  const way = tryForm({
    ...rest,
    fields: [picker.element, rest.fields],
    async request(signal) {
      const [file] = picker.input.files;
      if (!file) throw new Error(`Choose ${noun} in the Try tab first.`);
      return [await request(file, signal), file];
    },
    show: ([result, file]) => show(result, file),
  });
  picker.input.addEventListener(
    "change",
    () => picker.input.files.length && way.form.requestSubmit(),
  );
  return way;
}

let shownFile = "";

// An address for an <img> or <audio>. Only the latest one stays valid.
export function addressOf(file) {
  URL.revokeObjectURL(shownFile);
  return (shownFile = URL.createObjectURL(file));
}
