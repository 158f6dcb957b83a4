// Tries transcription on an audio file.
import { html } from "./dom.js";
import { sentence } from "./format.js";
import { call, taskPath } from "./server.js";
import { addressOf, tryFile } from "./try_form.js";
import { field, note } from "./widgets.js";

const clock = (seconds) =>
  `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

export function trySpeech({ name }) {
  const language = html("input", {
    placeholder: "Detected, or a code like en",
    autocapitalize: "off",
  });
  return tryFile({
    noun: "an audio file",
    formats: "WAV, MP3, FLAC or Ogg",
    accept: "audio/*",
    fields: field("Language", language),
    action: "Transcribe",
    hint: "The transcript appears here.",
    request(file, signal) {
      const form = new FormData();
      form.append("file", file);
      form.append("response_format", "verbose_json");
      if (language.value.trim()) form.append("language", language.value.trim());
      return call(`${taskPath(name)}/v1/audio/transcriptions`, form, signal);
    },
    show: ({ language: spoken, duration, segments }, file) => [
      html("audio", { controls: true, src: addressOf(file), "aria-label": file.name }),
      html("h2", {}, `${sentence(spoken)}, ${clock(duration)}`),
      segments.length
        ? html(
            "dl",
            { class: "transcript" },
            segments.map(({ start, text }) => [
              html("dt", {}, clock(start)),
              html("dd", { dir: "auto" }, text),
            ]),
          )
        : note("No speech was found."),
    ],
  });
}
