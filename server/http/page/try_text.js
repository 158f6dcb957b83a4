// Tries the tasks that read a text: embeddings, reranking, classification and entities.
import { html, svg } from "./dom.js";
import { counted, percent, shortened } from "./format.js";
import { call, taskPath } from "./server.js";
import { tryForm } from "./try_form.js";
import { field, note, scoreList, table, textArea } from "./widgets.js";

const MOST_LABELS = 10;
const COLOURS = 6;

const linesOf = (area) => area.value.split("\n").filter((line) => line.trim());
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

// These routes would otherwise cut a long text, and answer for a part of what the user sees.
const WHOLE = { truncate: false };

// Gives the class of a label's colour, the same for equal labels.
export function colouring(labels) {
  const distinct = [...new Set(labels)];
  return (label) => `colour-${distinct.indexOf(label) % COLOURS}`;
}

// A regression's scores are not probabilities.
export function labelScores(labels) {
  const areShares = labels.every(({ score }) => score >= 0 && score <= 1);
  const row = ({ label, score }) => [label, score, areShares ? percent(score) : String(score)];
  return scoreList(labels.slice(0, MOST_LABELS).map(row));
}

function vectorView(vector) {
  const peak = vector.reduce((most, value) => Math.max(most, Math.abs(value)), Number.MIN_VALUE);
  const d = vector.map((value, i) => `M${i + 0.5} 0V${(-value / peak).toFixed(3)}`).join("");
  const chart = svg(
    "svg",
    {
      class: "vector",
      viewBox: `0 -1 ${vector.length} 2`,
      preserveAspectRatio: "none",
      "aria-hidden": true,
    },
    svg("path", { d }),
  );
  const numbers = html(
    "details",
    {},
    html("summary", {}, "Its numbers"),
    html("pre", { tabindex: 0 }, vector.join(", ")),
  );
  return [html("h2", {}, `Embedding of ${counted(vector.length, "dimension")}`), chart, numbers];
}

export function tryEmbedding({ name }) {
  const text = textArea("A cat sat on the mat.", 2, { required: true });
  const others = textArea("A kitten rests on a rug.\nThe dog sings.\nInterest rates rose.", 5);
  return tryForm({
    fields: [field("Text", text), field("Compare it with, one text a line", others)],
    action: "Embed",
    hint: "The embedding appears here, and how similar the other texts are.",
    async request(signal) {
      const inputs = [text.value, ...linesOf(others)];
      return [inputs, await call(`${taskPath(name)}/embed`, { inputs, ...WHOLE }, signal)];
    },
    show([[, ...texts], [vector, ...vectors]]) {
      const ranked = texts
        .map((other, i) => [shortened(other, 300), cosine(vector, vectors[i])])
        .sort((a, b) => b[1] - a[1]);
      const similarity = [
        html("h2", {}, "Cosine similarity"),
        scoreList(ranked.map((row) => [...row, row[1].toFixed(3)])),
      ];
      return [texts.length && similarity, vectorView(vector)];
    },
  });
}

export function tryRerank({ name }) {
  const query = textArea("Who purrs?", 2, { required: true });
  const documents = textArea("Dogs bark.\nA happy cat purrs.\nRome is in Italy.", 5, {
    required: true,
  });
  return tryForm({
    fields: [field("Query", query), field("Documents, one a line", documents)],
    action: "Rank",
    hint: "The documents appear here, the most relevant first.",
    request: (signal) =>
      call(
        `${taskPath(name)}/rerank`,
        { query: query.value, texts: linesOf(documents), return_text: true, ...WHOLE },
        signal,
      ),
    show: (ranked) => [
      html("h2", {}, "Relevance"),
      scoreList(ranked.map(({ text, score }) => [shortened(text, 300), score, score.toFixed(3)])),
    ],
  });
}

export function tryTextLabels({ name }) {
  const [text, pair] = [
    textArea("Ada loved her day in Rome.", 4, { required: true }),
    textArea("", 2),
  ];
  const inputs = () => (pair.value ? { text: text.value, text_pair: pair.value } : text.value);
  return tryForm({
    fields: [field("Text", text), field("Second text, if the model takes pairs", pair)],
    action: "Classify",
    hint: "The labels appear here, the likeliest first.",
    request: (signal) => call(taskPath(name), { inputs: inputs(), ...WHOLE }, signal),
    show: ([labels]) => [html("h2", {}, "Labels"), labelScores(labels)],
  });
}

// Offsets count code points, and JavaScript's strings do not.
function markedText(text, entities, colourOf) {
  const [characters, parts] = [[...text], []];
  let at = 0;
  for (const { start, end, entity_group: label } of entities) {
    const from = Math.max(start, at);
    const word = characters.slice(from, end).join("");
    parts.push(
      characters.slice(at, from).join(""),
      html("mark", { class: colourOf(label) }, word, html("small", {}, label)),
    );
    at = Math.max(end, at);
  }
  return html("p", { class: "marked", dir: "auto" }, parts, characters.slice(at).join(""));
}

export function tryEntities({ name }) {
  const text = textArea("Ada met Charles in Rome.", 6, { required: true });
  return tryForm({
    fields: field("Text", text),
    action: "Find entities",
    hint: "The text appears here, with its entities marked.",
    request: async (signal) => [
      text.value,
      await call(taskPath(name), { inputs: text.value, ...WHOLE }, signal),
    ],
    show([sent, entities]) {
      const rows = entities.map(({ word, entity_group, score }) => [
        word,
        entity_group,
        percent(score),
      ]);
      return [
        markedText(sent, entities, colouring(entities.map((entity) => entity.entity_group))),
        rows.length
          ? table("Entities", [["Entity"], ["Label"], ["Score", "number"]], rows)
          : note("No entities were found."),
      ];
    },
  });
}
