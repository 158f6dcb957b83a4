// Tries a model of tables: on one record, or on a CSV file.
import { csvLine, readCsv } from "./csv.js";
import { html } from "./dom.js";
import { counted, percent, shortened } from "./format.js";
import { callExactly } from "./server.js";
import { tryFile, tryForm } from "./try_form.js";
import { labelScores } from "./try_text.js";
import { field, scroller, table } from "./widgets.js";

const [MOST_UNNAMED_FIELDS, MOST_FIELDS] = [32, 500];
const [MOST_ROWS, MOST_COLUMNS] = [200, 30];

// A {name, datatype} for each column. Empty if they are too many to type, and null if the model's
// inputs are not a table's rows.
export function recordFields({ inputs, columns }) {
  const required = inputs.filter((input) => !input.optional);
  const widthOf = ({ shape }) => (shape.length === 2 ? shape[1] : 1);
  const hasRows = ({ shape }) => shape.length <= 2 && (shape[0] === -1 || shape[0] === 1);
  if (!required.length || !required.every(hasRows)) return null;
  const named = (names) => names.map((name) => ({ name, datatype: required[0].datatype }));
  if (columns) return columns.length > MOST_FIELDS ? [] : named(columns.map(String));
  if (required.every((input) => widthOf(input) === 1))
    return required.length > MOST_FIELDS ? [] : required;
  const width = widthOf(required[0]);
  if (required.length > 1 || width < 1) return null;
  return width > MOST_UNNAMED_FIELDS
    ? []
    : named(Array.from({ length: width }, (_, i) => `Column ${i + 1}`));
}

function predict(name, csv, signal) {
  const body = new Blob([csv], { type: "text/csv" });
  return callExactly(`v1/models/${encodeURIComponent(name)}:predict`, body, signal);
}

const valueText = (value) =>
  shortened(typeof value === "string" ? value : JSON.stringify(value), 2000);

export function tryRecord(model) {
  const columns = recordFields(model);
  const examples = model.example?.inputs ?? [];
  const initial = ({ datatype }, i) => {
    const values = (examples.length === 1 ? examples[0] : examples[i])?.values ?? [];
    return String(
      values[examples.length === 1 ? i % values.length : 0] ?? (datatype === "BYTES" ? "" : 0),
    );
  };
  const controls = columns.map((column, i) =>
    html("input", { value: initial(column, i), autocomplete: "off" }),
  );
  // As CSV, the server reads each cell just as it was typed.
  const csv = () =>
    [columns.map((column) => column.name), controls.map((control) => control.value.trim())]
      .map(csvLine)
      .join("\n");
  return tryForm({
    fields: html(
      "div",
      { class: "record" },
      columns.map((column, i) => field(column.name, controls[i])),
    ),
    action: "Predict",
    hint: "The prediction appears here.",
    request: (signal) => predict(model.name, csv(), signal),
    show({ predictions: [prediction], probabilities, classes }) {
      const scores = probabilities?.[0]
        .map((score, i) => ({ label: String(classes?.[i] ?? i), score }))
        .sort((a, b) => b.score - a.score);
      return [
        html("h2", {}, "Prediction"),
        html("p", { class: "prediction" }, valueText(prediction)),
        scores && labelScores(scores),
      ];
    },
  });
}

export const tryCsv = ({ name }) =>
  tryFile({
    noun: "a CSV file",
    formats: "Its first row names the columns",
    accept: ".csv,.tsv,.txt,text/csv",
    action: "Predict",
    hint: "Each row appears here, with its prediction.",
    stacked: true,
    request: (file, signal) => predict(name, file, signal),
    async show({ predictions, probabilities }, file) {
      const [header, ...rows] = await readCsv(file);
      // If the server read other rows, no cell may seem to belong to a prediction.
      const titles = rows.length === predictions.length ? header.slice(0, MOST_COLUMNS) : [];
      const columns = [
        ["Row", "number"],
        ["Prediction", "strong"],
        probabilities && ["Probability", "number"],
        ...titles.map((title) => [title]),
      ];
      const row = (prediction, i) => [
        i + 1,
        shortened(valueText(prediction), 200),
        ...(probabilities ? [percent(probabilities[i].reduce((a, b) => Math.max(a, b)))] : []),
        ...titles.map((_, column) => shortened(rows[i][column] ?? "", 60)),
      ];
      const title = `${counted(predictions.length, "row")}${predictions.length > MOST_ROWS ? `, of which these are the first ${MOST_ROWS}` : ""}`;
      return [
        html("h2", {}, title),
        scroller(
          "Predictions",
          table("Predictions", columns.filter(Boolean), predictions.slice(0, MOST_ROWS).map(row)),
        ),
      ];
    },
  });
