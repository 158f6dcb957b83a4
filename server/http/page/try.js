// Sends a request that the user can edit.
import { byId } from "./dom.js";
import { call, modelPath, send } from "./server.js";

const MOST_SPELLED = 16;
const MOST_SHOWN = 20000;
let model = "";

function zeros({ shape, datatype }) {
  const count = shape.reduce((product, size) => product * size, 1);
  return Array(count).fill({ BYTES: "", BOOL: false }[datatype] ?? 0);
}

function show(text, failed) {
  const answer = byId("answer");
  answer.textContent = text.length > MOST_SHOWN ? `${text.slice(0, MOST_SHOWN)}…` : text;
  answer.className = failed ? "error" : "";
  answer.hidden = !text;
}

export async function tryModel(name) {
  const { inputs } = await call("GET", modelPath(name));
  const lines = inputs.map((input) => {
    const sized = { ...input, shape: input.shape.map((size) => (size < 0 ? 1 : size)) };
    const data = zeros(sized);
    return `  ${JSON.stringify(data.length > MOST_SPELLED ? sized : { ...sized, data })}`;
  });
  model = name;
  byId("try-title").textContent = `Try ${name}`;
  byId("request").value = `{"inputs": [\n${lines.join(",\n")}\n]}`;
  byId("try").hidden = false;
  byId("request").focus();
  show("");
}

// The text goes as typed where it can, since JavaScript rounds large integers and has no NaN.
function withZeros(text) {
  try {
    const request = JSON.parse(text);
    if (request.inputs.every((input) => "data" in input)) return text;
    for (const input of request.inputs) input.data ??= zeros(input);
    return JSON.stringify(request);
  } catch {
    return text;
  }
}

byId("try-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    show(await send("POST", `${modelPath(model)}/infer`, withZeros(byId("request").value)));
  } catch (error) {
    show(error.message, true);
  }
});
