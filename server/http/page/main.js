// Takes the user's files to the server, and keeps the list of models fresh.
import { byId, html } from "./dom.js";
import { refreshModels } from "./models.js";
import { reportView } from "./report.js";
import { adminPath, call } from "./server.js";

const [form, files, name, progress, drop] = ["add", "files", "name", "progress", "drop"].map(byId);

const mainFile = () => [...files.files].find((file) => /\.onnx$/i.test(file.name)) ?? files.files[0];

function setBusy(busy) {
  byId("check").disabled = byId("upload").disabled = busy;
  progress.hidden = !busy;
}

// Once all is sent, the bar has no value while the server checks the model.
function showProgress(share) {
  if (share < 1) progress.value = share;
  else progress.removeAttribute("value");
}

async function sendFiles(path) {
  const [body, model] = [new FormData(), mainFile()];
  for (const file of files.files) body.append("file", file);
  setBusy(true);
  byId("report").replaceChildren();
  try {
    const report = await call("POST", path, body, showProgress);
    // A file too large to read here still gets its report, without the drawings.
    const bytes = report.findings.length ? await model.arrayBuffer().catch(() => []) : [];
    byId("report").replaceChildren(...reportView(model.name, report, new Uint8Array(bytes)));
  } catch (error) {
    byId("report").replaceChildren(html("p", { class: "error" }, error.message));
  }
  setBusy(false);
  refreshModels();
}

const check = () => files.reportValidity() && sendFiles("onnxd/v1/check");

function takeFiles() {
  if (!mainFile()) return;
  if (!name.dataset.typed) name.value = mainFile().name.replace(/\.onnx$/i, "");
}

name.addEventListener("input", () => (name.dataset.typed = name.value));
files.addEventListener("change", takeFiles);
byId("check").addEventListener("click", check);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  sendFiles(adminPath(name.value));
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type !== "drop" || !progress.hidden) return;
    files.files = event.dataTransfer.files;
    takeFiles();
    check();
  });
}

// After a failure it waits longer, since the server logs each call that it denies.
let timer;
async function watch() {
  const fine = document.hidden || (await refreshModels());
  clearTimeout(timer);
  timer = setTimeout(watch, fine ? 2000 : 30000);
}
byId("token").addEventListener("change", watch);
watch();
