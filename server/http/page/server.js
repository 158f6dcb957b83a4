// Calls the server's public routes. Paths are relative, so the page also works behind a prefix.
import { byId } from "./dom.js";

const UNREACHABLE = "The server cannot be reached.";

export const adminPath = (name) => `onnxd/v1/models/${encodeURIComponent(name)}`;
export const v2Path = (name) => `v2/models/${encodeURIComponent(name)}`;
export const taskPath = (name) => `models/${encodeURIComponent(name)}`;

function authorization() {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("The token has a character that HTTP cannot carry.");
  return token ? { Authorization: `Bearer ${token}` } : {};
}

// Reads JSON as the server writes it. NaN, infinities and integers that JavaScript would round
// come back as strings.
export function parseReply(text) {
  const quoted = text.replace(
    /"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity|(?<![\d.-])-?\d{16,}(?![\d.eE])/g,
    (token) => (token.startsWith('"') ? token : `"${token}"`),
  );
  return JSON.parse(quoted);
}

// OpenAI's routes nest the message.
const messageOf = ({ error }) => error.message ?? error;

function failure(status, body) {
  let message;
  try {
    message = messageOf(JSON.parse(body));
  } catch {
    // A proxy may answer in HTML.
    message = `The server answered with HTTP status ${status}.`;
  }
  return Object.assign(new Error(message), { status });
}

// A `body` makes it a POST, and a plain object is sent as JSON. Throws the server's message, with
// its `status`, unless the answer is a 200.
export async function send(path, body, signal) {
  const options = {
    method: body === undefined ? "GET" : "POST",
    headers: authorization(),
    body,
    signal,
  };
  if (body?.constructor === Object) options.body = JSON.stringify(body);
  const response = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (!response.ok) throw failure(response.status, await response.text());
  return response;
}

export const call = async (...request) => (await send(...request)).json();

// For replies that hold a model's values.
export const callExactly = async (...request) => parseReply(await (await send(...request)).text());

// Yields the server-sent events of one of OpenAI's routes.
export async function* stream(...request) {
  const reader = (await send(...request)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server ended the reply early.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(messageOf(event));
      yield event;
    }
  }
}

// Gives the report, also of a refused model. Unlike fetch, XMLHttpRequest tells how much is sent.
export function sendModel(path, form, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onload = () =>
      [200, 422].includes(request.status)
        ? resolve(request.response)
        : reject(failure(request.status, request.response));
    request.send(form);
  }).then(JSON.parse);
}
