// Which models the server has, and in what state. Nothing here makes it load one.
import { adminPath, call } from "./server.js";

// Why admin calls are refused, if they are. The server logs each refusal, so the page makes no more
// of them until the token changes.
export const access = { refusal: "" };

export const isFailed = (entry) => !["", "unloaded", "on demand"].includes(entry.reason);
export const isOnDemand = (entry) => entry.reason === "on demand";

// Triton's index needs only the inference token. It does not say which version is active.
async function readIndex(name) {
  const index = (await call("v2/repository/index", {})).filter(
    (entry) => !name || entry.name === name,
  );
  const entries = index.map((entry) => ({
    ...entry,
    version: Number(entry.version ?? 0),
    findings: [],
  }));
  const newest = new Map(
    entries.filter((entry) => entry.state === "READY").map((entry) => [entry.name, entry]),
  );
  for (const entry of newest.values()) entry.active = true;
  return entries;
}

async function readVersions(name) {
  if (access.refusal) return readIndex(name);
  try {
    return (await call(name ? adminPath(name) : "onnxd/v1/models")).models;
  } catch (error) {
    if (name && error.status === 404) return [];
    if (![401, 403].includes(error.status)) throw error;
    access.refusal = error.message;
    return readIndex(name);
  }
}

// A label, and the class of its badge.
function stateOf(versions, active, trial) {
  if (trial) return [trial.kind === "canary" ? `Canary ${trial.percent}%` : "Shadow", "accent"];
  if (versions.some((entry) => entry.state === "LOADING")) return ["Loading", "accent"];
  if (!active) return versions.some(isFailed) ? ["Failed", "error"] : ["Unloaded", ""];
  if (versions.some((entry) => entry.version >= active.version && isFailed(entry)))
    return ["Update failed", "warning"];
  return isOnDemand(active) ? ["On demand", ""] : ["Ready", "good"];
}

// All models or, with a name, none or one. `shown` is the active version, or else the newest.
export async function readModels(only = "") {
  return [...Map.groupBy(await readVersions(only), (entry) => entry.name)].map(
    ([name, versions]) => {
      const active = versions.find((entry) => entry.active);
      const trial = versions.find((entry) => entry.trial)?.trial;
      const [state, tone] = stateOf(versions, active, trial);
      return { name, versions, active, shown: active ?? versions.at(-1), trial, state, tone };
    },
  );
}

// By the models' names. A model that has never been loaded has no known task.
export const readTasks = async () =>
  new Map((await call("v1/models")).data.map(({ id, task }) => [id, task]));
