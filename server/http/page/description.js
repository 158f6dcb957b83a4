// What a version takes and gives. Asking for it loads a version that loads on demand.
import { adminPath, call, callExactly, v2Path } from "./server.js";

// A request that the model accepts and `snippets` that send it, or else the `error`. With a version
// in the path the snippets would name it, and fail once it is replaced.
const readExample = (name) =>
  callExactly(`${adminPath(name)}/example`).catch((error) => ({ error }));

export async function describe(name, version) {
  const path = `${v2Path(name)}/versions/${version}`;
  const [metadata, config] = await Promise.all([call(path), call(`${path}/config`)]);
  const parameter = (key) => config.parameters?.[key]?.string_value;
  const list = (key) => {
    // A config.pbtxt may have a parameter of the same name.
    try {
      const value = JSON.parse(parameter(key));
      return Array.isArray(value) ? value : null;
    } catch {
      return null;
    }
  };
  const task = list("task_inputs") ? parameter("task") : "";
  const optional = new Set(
    config.input.filter((input) => input.optional).map((input) => input.name),
  );
  const inputs = task
    ? list("task_inputs")
    : metadata.inputs.map((input) => ({ ...input, optional: optional.has(input.name) }));
  const outputs = task ? list("task_outputs") : metadata.outputs;
  const columns = list("columns");
  const offered = readExample(name);
  // A task is tried on texts and files, so it need not wait for the server to find tensors.
  const example = task ? undefined : (await offered).example;
  return {
    name,
    task,
    inputs,
    outputs,
    columns,
    example,
    offered,
    signature: JSON.stringify([task, inputs, columns]),
  };
}
