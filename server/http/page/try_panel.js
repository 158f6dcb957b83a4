// Chooses how a model is tried. Each way is {element, repeat, close}: `repeat` sends its request
// again for a profile, and `close` cancels what is in flight.
import { html } from "./dom.js";
import { tryChat, tryCompletion } from "./try_generation.js";
import { tryDetection, tryImageLabels } from "./try_image.js";
import { trySpeech } from "./try_speech.js";
import { recordFields, tryCsv, tryRecord } from "./try_table.js";
import { tryTensors } from "./try_tensors.js";
import { tryEmbedding, tryEntities, tryRerank, tryTextLabels } from "./try_text.js";
import { button } from "./widgets.js";

const BY_TASK = {
  embedding: tryEmbedding,
  rerank: tryRerank,
  "text-classification": tryTextLabels,
  "token-classification": tryEntities,
  "image-classification": tryImageLabels,
  "object-detection": tryDetection,
  transcription: trySpeech,
};

// By their titles, the likeliest first.
function waysOf(model) {
  if (model.task === "generation") {
    // A generator has this input only if it has a chat template.
    const chats = model.inputs.some((input) => input.name === "messages");
    return { ...(chats && { Chat: tryChat }), Completion: tryCompletion };
  }
  if (Object.hasOwn(BY_TASK, model.task)) return { Task: BY_TASK[model.task] };
  const fields = recordFields(model);
  if (!fields) return { Tensors: tryTensors };
  return fields.length
    ? { Record: tryRecord, CSV: tryCsv, Tensors: tryTensors }
    : { Tensors: tryTensors, CSV: tryCsv };
}

export function tryPanel(model) {
  let chosen;
  const ways = Object.entries(waysOf(model)).map(([title, make]) => {
    const way = { ...make(model), toggle: button(title, () => choose(way)) };
    // A CSV may be dropped while the record shows.
    way.element.querySelector(".drop input")?.addEventListener("change", () => choose(way));
    return way;
  });

  function choose(wanted) {
    chosen = wanted;
    for (const way of ways)
      [way.element.hidden, way.toggle.ariaPressed] = [way !== chosen, way === chosen];
  }

  choose(ways[0]);
  const toggles =
    ways.length > 1 &&
    html(
      "div",
      { class: "toggles", role: "group", "aria-label": "Kind of input" },
      ways.map((way) => way.toggle),
    );
  return {
    element: html(
      "div",
      { class: "stack" },
      toggles,
      ways.map((way) => way.element),
    ),
    repeat: () => chosen.repeat(),
    close: () => ways.forEach((way) => way.close()),
  };
}
