// How a program calls the model: its tensors, and the server's snippets.
import { html } from "./dom.js";
import { snippetViews } from "./report.js";
import { problem, table } from "./widgets.js";

function tensors(title, list) {
  const shape = (tensor) => `[${tensor.shape.map((size) => (size < 0 ? "?" : size)).join(", ")}]`;
  const row = (tensor) => [
    [
      html("code", {}, tensor.name),
      tensor.optional && html("span", { class: "faint" }, " optional"),
    ],
    tensor.datatype,
    shape(tensor),
  ];
  return html(
    "div",
    { class: "tensors" },
    table(`${title}s`, [[title], ["Type"], ["Shape"]], list.map(row)),
  );
}

export function callPanel({ inputs, outputs, offered }) {
  const element = html(
    "div",
    { class: "stack" },
    html("div", { class: "split" }, tensors("Input", inputs), tensors("Output", outputs)),
  );
  offered.then(({ snippets = {}, error }) =>
    element.append(...(error ? [problem(error)] : snippetViews(snippets))),
  );
  return element;
}
