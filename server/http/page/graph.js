// Draws the nodes around a finding. It reads them from the user's own copy of the model, by the
// finding's path, so this works for a model that the server refused and did not keep.
import { svg } from "./dom.js";

// The numbers that onnx.proto gives to the fields on the way to a node or a value.
const STEPS = { graph: 7, functions: 25, node: 1, attribute: 5, g: 6, graphs: 11 };
const VALUES = { initializer: [5, 8], input: [11, 1], output: [12, 1], value_info: [13, 1] };
const FUNCTION_NODES = 7;
const [WIDTH, HEIGHT, GAP, MOST_IN_A_ROW] = [132, 32, 18, 3];

// The length-delimited fields of a protobuf message, as lists by field number.
function fieldsOf(bytes = new Uint8Array()) {
  const fields = {};
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; at < bytes.length; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) break;
    }
    return value;
  };
  while (at < bytes.length) {
    const key = varint();
    if (key % 8 === 0) {
      varint();
      continue;
    }
    const size = key % 8 === 2 ? varint() : key % 8 === 1 ? 8 : 4;
    if (key % 8 === 2) (fields[Math.floor(key / 8)] ??= []).push(bytes.subarray(at, at + size));
    at += size;
  }
  return fields;
}

const texts = (list = []) => list.map((bytes) => new TextDecoder().decode(bytes));

function nodeOf(bytes) {
  const fields = fieldsOf(bytes);
  const [inputs, outputs, [name], [type]] = [1, 2, 3, 4].map((number) => texts(fields[number]));
  return { inputs: inputs.filter(Boolean), outputs, name: name || outputs[0], type };
}

// The innermost node or value on the path, and the nodes of the graph that holds it.
function locate(model, path) {
  let [fields, inFunction, found] = [fieldsOf(model), false, null];
  for (const step of path.split(".")) {
    const [, field, index = 0] = step.match(/^(\w+)(?:\[(\d+)\])?$/) ?? [];
    const nodes = fields[inFunction ? FUNCTION_NODES : STEPS.node] ?? [];
    if (field in VALUES && !found?.isCurrent && !inFunction) {
      const [number, nameNumber] = VALUES[field];
      const [name] = texts(fieldsOf(fields[number]?.[index])[nameNumber]);
      return {
        nodes,
        centre: { type: field, name, inputs: [name], outputs: [name] },
        isValue: true,
      };
    }
    const next = field === "node" ? nodes[index] : fields[STEPS[field]]?.[index];
    if (!next) break;
    if (found) found.isCurrent = false;
    if (field === "node") found = { nodes, centre: nodeOf(next), isCurrent: true };
    [fields, inFunction] = [fieldsOf(next), field === "functions"];
  }
  return found;
}

function rowsAround({ nodes, centre, isValue }) {
  const all = nodes.map(nodeOf);
  const above = [...new Set(centre.inputs)].map(
    (name) => all.find((node) => node.outputs.includes(name)) ?? (!isValue && { type: "", name }),
  );
  const below = all.filter((node) => node.inputs.some((name) => centre.outputs.includes(name)));
  const shortened = (row) =>
    row.length <= MOST_IN_A_ROW
      ? row
      : [...row.slice(0, MOST_IN_A_ROW - 1), { name: `${row.length - MOST_IN_A_ROW + 1} more` }];
  return [above.filter(Boolean), [centre], below].filter((row) => row.length).map(shortened);
}

// Null if the finding is about no node or value.
export function drawAround(model, finding) {
  const found = locate(model, finding.path);
  if (!found) return null;
  const rows = rowsAround(found);
  const widest = Math.max(...rows.map((row) => row.length));
  const [width, height] = [widest * (WIDTH + 8), rows.length * (HEIGHT + GAP) - GAP + 4];
  const centreRow = rows.findIndex((row) => row[0] === found.centre);
  const top = (row) => 2 + row * (HEIGHT + GAP);
  const fitted = (text = "") => (text.length > 19 ? `…${text.slice(-18)}` : text);
  const boxes = rows.flatMap((row, r) =>
    row.map((node, column) => {
      const [x, y] = [width / 2 + (column - (row.length - 1) / 2) * (WIDTH + 8), top(r)];
      const [y1, y2] = r < centreRow ? [y + HEIGHT, top(centreRow)] : [y, top(centreRow) + HEIGHT];
      const mark = r === centreRow ? finding.severity : "";
      return svg(
        "g",
        {},
        svg("title", {}, node.name),
        r !== centreRow && svg("line", { x1: x, y1, x2: width / 2, y2 }),
        svg("rect", { x: x - WIDTH / 2, y, width: WIDTH, height: HEIGHT, rx: 5, class: mark }),
        svg("text", { x, y: y + 13, "font-weight": "bold" }, fitted(node.type)),
        svg("text", { x, y: y + (node.type ? 26 : 20) }, fitted(node.name)),
      );
    }),
  );
  const label = `The nodes around ${finding.place}`;
  return svg(
    "svg",
    {
      class: "graph",
      width,
      height,
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": label,
    },
    boxes,
  );
}
