// Tries any model, with a V2 request that the user can edit.
import { html } from "./dom.js";
import { shortened, whole } from "./format.js";
import { parseReply, send, v2Path } from "./server.js";
import { tryForm } from "./try_form.js";
import { field, note, textArea } from "./widgets.js";

const MOST_SPELLED = 64;
const MOST_SENT = 20_000_000;
const MOST_VALUES = 200;
const MOST_CHARACTERS = 20000;

const countOf = (shape) => shape.reduce((product, size) => product * size, 1);
const filled = (shape, values) =>
  Array.from({ length: countOf(shape) }, (_, i) => values[i % values.length]);

const valuesText = (datatype, values) =>
  values.map((value) => (datatype === "BYTES" ? JSON.stringify(value) : value)).join(", ");

// For a model that the server has no example of.
function guess(inputs) {
  const zeros = ({ name, datatype, shape }) => ({
    name,
    datatype,
    shape: shape.map((size) => (size < 0 ? 1 : size)),
    values: [{ BYTES: "", BOOL: false }[datatype] ?? 0],
  });
  return { inputs: inputs.filter((input) => !input.optional).map(zeros) };
}

function requestText({ inputs, outputs, parameters }) {
  const inputText = ({ name, datatype, shape, values }) => {
    const [key, list] =
      countOf(shape) > MOST_SPELLED ? ["repeat", values] : ["data", filled(shape, values)];
    const head = `"name": ${JSON.stringify(name)}, "datatype": "${datatype}", "shape": [${shape.join(", ")}]`;
    return `  {${head},\n   "${key}": [${valuesText(datatype, list)}]}`;
  };
  const others = Object.entries({ outputs, parameters })
    .filter(([, value]) => value)
    .map(([key, value]) => `, "${key}": ${JSON.stringify(value)}`);
  return `{"inputs": [\n${inputs.map(inputText).join(",\n")}\n]${others.join("")}}`;
}

// Turns each "repeat" into "data". Other text goes as typed, for the server to judge: JavaScript
// rounds large integers, and has no NaN.
function expanded(text) {
  let request;
  try {
    request = JSON.parse(text, (_, value, read) =>
      typeof value === "number" && read ? JSON.rawJSON(read.source) : value,
    );
  } catch {
    return text;
  }
  const repeating = [request?.inputs]
    .flat()
    .filter((input) => Array.isArray(input?.repeat) && Array.isArray(input.shape));
  for (const input of repeating) {
    const shape = input.shape.map((size) => Number(size.rawJSON ?? size));
    if (countOf(shape) > MOST_SENT)
      throw new Error(`The page sends at most ${whole(MOST_SENT)} values for an input.`);
    [input.data, input.repeat] = [filled(shape, input.repeat), undefined];
  }
  return repeating.length ? JSON.stringify(request) : text;
}

function outputView({ name, datatype, shape, data }) {
  const values = valuesText(datatype, data.slice(0, MOST_VALUES));
  const rest = data.length > MOST_VALUES ? `, and ${whole(data.length - MOST_VALUES)} more` : "";
  return html(
    "div",
    { class: "stack tight" },
    html(
      "div",
      { class: "row baseline" },
      html("h2", {}, name),
      note(`${datatype} [${shape.join(", ")}]`),
    ),
    html("pre", { tabindex: 0 }, shortened(values, MOST_CHARACTERS), rest),
  );
}

export function tryTensors(model) {
  const request = textArea(requestText(model.example ?? guess(model.inputs)), 10, {
    class: "code",
    spellcheck: "false",
    required: true,
  });
  return tryForm({
    fields: [
      field("Request", request),
      note('In place of "data", "repeat" gives values that repeat until they fill the shape.'),
      model.example?.problem &&
        html(
          "p",
          { class: "notice warning" },
          `These inputs are a guess: ${model.example.problem}`,
        ),
    ],
    action: "Send",
    hint: "The outputs appear here.",
    request: async (signal) =>
      (await send(`${v2Path(model.name)}/infer`, expanded(request.value), signal)).text(),
    show: (reply) => [
      parseReply(reply).outputs.map(outputView),
      html(
        "details",
        {},
        html("summary", {}, "The reply as JSON"),
        html("pre", { tabindex: 0 }, shortened(reply, MOST_CHARACTERS)),
      ),
    ],
  });
}
