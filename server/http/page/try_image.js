// Tries the tasks that read a photo: classification and detection.
import { html, svg, update } from "./dom.js";
import { counted, percent } from "./format.js";
import { call, taskPath } from "./server.js";
import { addressOf, tryFile } from "./try_form.js";
import { colouring, labelScores } from "./try_text.js";
import { field } from "./widgets.js";

const PHOTO = {
  noun: "a photo",
  formats: "JPEG, PNG or WebP",
  accept: "image/jpeg,image/png,image/webp",
};
// The server is asked for everything above this, so that the slider needs no further request.
const LEAST_SCORE = 0.1;

async function imageOf(file) {
  const image = html("img", { src: addressOf(file), alt: file.name });
  await image.decode();
  return image;
}

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

export const tryImageLabels = ({ name }) =>
  tryFile({
    ...PHOTO,
    action: "Classify",
    hint: "The photo appears here, with its likeliest labels.",
    request: (file, signal) => call(taskPath(name), file, signal),
    show: async (labels, file) => [html("figure", {}, await imageOf(file)), labelScores(labels)],
  });

// Boxes are in the pixels of the upright photo, which is how browsers show it.
function boxOver({ naturalWidth: width, naturalHeight: height }, { label, box }, colour) {
  const place = {
    x: percent(Math.max(box.xmin, 0) / width),
    y: percent(Math.max(box.ymin, 0) / height),
  };
  const size = {
    width: percent(Math.max(Math.min(box.xmax, width) - Math.max(box.xmin, 0), 0) / width),
    height: percent(Math.max(Math.min(box.ymax, height) - Math.max(box.ymin, 0), 0) / height),
  };
  return svg(
    "g",
    { class: colour },
    svg("rect", { ...place, ...size, rx: 3 }),
    svg("text", { ...place, dx: 7, dy: 18 }, label),
  );
}

export function tryDetection({ name }) {
  let draw = () => {};
  const slider = html("input", {
    type: "range",
    min: LEAST_SCORE,
    max: 0.99,
    step: 0.01,
    value: 0.5,
    input: () => draw(),
  });
  return tryFile({
    ...PHOTO,
    fields: field("Lowest score to show", slider),
    action: "Detect",
    hint: "The photo appears here, with a box around each object.",
    request: async (file, signal) =>
      call(
        taskPath(name),
        { inputs: await dataUrlOf(file), parameters: { threshold: LEAST_SCORE } },
        signal,
      ),
    async show(objects, file) {
      const [image, boxes] = [
        await imageOf(file),
        svg("svg", { class: "boxes", "aria-hidden": true }),
      ];
      const found = html("div", { class: "stack tight" });
      const ranked = objects.toSorted((a, b) => b.score - a.score);
      const colourOf = colouring(ranked.map((object) => object.label));
      draw = () => {
        const shown = ranked.filter((object) => object.score >= slider.valueAsNumber);
        const chip = ({ label, score }) =>
          html(
            "li",
            {},
            html("mark", { class: colourOf(label) }, label, html("small", {}, percent(score))),
          );
        update(
          boxes,
          shown.map((object) => boxOver(image, object, colourOf(object.label))),
        );
        const title = `${counted(shown.length, "object")} at ${Math.round(100 * slider.valueAsNumber)}% or more`;
        update(
          found,
          html("h2", {}, title),
          html("ul", { class: "row tight chips" }, shown.map(chip)),
        );
      };
      draw();
      return [html("figure", {}, image, boxes), found];
    },
  });
}
