// Shows the view that the address names, and keeps it fresh. A view is {element, title, refresh}.
import { addView } from "./add_view.js";
import { access } from "./catalog.js";
import { byId, html, replace, update } from "./dom.js";
import { listView } from "./list_view.js";
import { modelView } from "./model_view.js";

const POLL_MS = 2000;
const RETRY_MS = 5000;

// These, and the latest model's view, keep what the user typed while another view shows.
const [list, add] = [listView(), addView()];
let model, view, timer;

function showNotice(error) {
  const limited =
    access.refusal &&
    `Without admin access you can only try models. The server says: ${access.refusal}`;
  const text =
    error?.status === 401
      ? `Enter the server's token above. It says: ${error.message}`
      : (error?.message ?? limited);
  update(byId("notice"), text && html("p", { class: `notice ${error ? "error" : ""}` }, text));
}

async function poll() {
  const [polled, start] = [view, performance.now()];
  clearTimeout(timer);
  if (document.hidden) return;
  let failure;
  await polled.refresh().catch((error) => (failure = error));
  if (polled !== view) return;
  showNotice(failure);
  clearTimeout(timer);
  // Only another token helps against a 401. A slow server is asked less often.
  const wait = Math.min(
    Math.max(failure ? RETRY_MS : POLL_MS, 5 * (performance.now() - start)),
    30000,
  );
  if (failure?.status !== 401) timer = setTimeout(poll, wait);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function viewAt(hash) {
  const [path, query] = hash.split("?");
  const [, page, name, tab] = path.split("/").map(decoded);
  if (page === "add") return add;
  if (page !== "models" || !name) return list.at(new URLSearchParams(query));
  if (model?.title !== name) {
    model?.close();
    model = modelView(name);
  }
  return model.at(tab);
}

function navigate() {
  const before = view;
  view = viewAt(location.hash);
  if (view !== before) {
    replace(byId("view"), view.element);
    document.title = `${view.title} · onnxd`;
    byId("to-models").ariaCurrent = view === list ? "page" : null;
    byId("to-add").ariaCurrent = view === add ? "page" : null;
    if (before) view.element.querySelector("h1").focus();
  }
  poll();
}

// A model goes to be checked, from any view. Other files go to the view's picker.
function takeDrop(files) {
  if ([...files].some((file) => /\.onnx$/i.test(file.name)) && view !== add) {
    history.pushState(null, "", "#/add");
    navigate();
  }
  const input = document.querySelector(".drop input");
  if (!input || !files.length) return;
  input.files = files;
  input.dispatchEvent(new CustomEvent("change", { detail: "dropped" }));
}

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") takeDrop(event.dataTransfer.files);
  });
}
byId("token").addEventListener("change", () => {
  access.refusal = "";
  list.expire();
  poll();
});
document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", navigate);
navigate();
