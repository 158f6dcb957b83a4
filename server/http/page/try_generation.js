// Tries a generator: as a chat, or by continuing a text. Replies stream in, and can be stopped.
import { html, replace } from "./dom.js";
import { counted, duration, rate } from "./format.js";
import { call, stream, taskPath } from "./server.js";
import { button, field, note, problem, textArea } from "./widgets.js";

const PROFILE_TOKENS = 16;
const DRAW_EVERY_MS = 50;

// Laying the reply out again for every token would freeze the page on a fast model.
function buffered(write) {
  let [unwritten, timer] = ["", null];
  function flush() {
    clearTimeout(timer);
    write(unwritten);
    [unwritten, timer] = ["", null];
  }
  function add(text) {
    unwritten += text;
    timer ??= setTimeout(flush, DRAW_EVERY_MS);
  }
  return { add, flush };
}

function statistics({ usage, reason, start, first, last }) {
  const tokens = usage.completion_tokens;
  const parts = [
    counted(tokens, "token"),
    first && `first after ${duration((first - start) / 1000)}`,
    // Pieces that arrive in one burst say nothing about the speed.
    last - first > 100 && `${rate((1000 * (tokens - 1)) / (last - first))} a second`,
    reason === "length" && "ended at the token limit",
  ];
  return parts.filter(Boolean).join(" · ");
}

// The form that both ways share. `begin()` gives the `request`, `write(text)` for each piece, and
// `end(failed)`. One button sends and stops, so the keyboard's focus stays on it.
function generatorForm({ path, fields, action, extra, begin }) {
  let running = null;
  const maxTokens = html("input", { type: "number", min: 1, value: 256, required: true });
  const temperature = html("input", {
    type: "number",
    min: 0,
    max: 2,
    step: "any",
    placeholder: "Default",
  });
  const go = html("button", { class: "primary", click: stopIfRunning }, action);
  const [status, failure] = [html("p", { class: "faint", role: "status" }), html("div")];

  function stopIfRunning(event) {
    if (!running) return;
    event?.preventDefault();
    running.abort();
  }

  async function read(request, write) {
    const options = {
      max_tokens: maxTokens.valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    };
    if (temperature.value) options.temperature = temperature.valueAsNumber;
    const seen = { start: performance.now() };
    for await (const {
      choices: [choice],
      usage,
    } of stream(path, { ...request, ...options }, running.signal)) {
      const text = choice?.delta?.content ?? choice?.text;
      [seen.usage, seen.reason] = [usage ?? seen.usage, choice?.finish_reason ?? seen.reason];
      if (!text) continue;
      seen.last = performance.now();
      seen.first ??= seen.last;
      write(text);
    }
    return statistics(seen);
  }

  async function submit(event) {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    const { request, write, end } = begin();
    const pieces = buffered(write);
    replace(go, "Stop");
    replace(failure);
    replace(status, "Writing…");
    try {
      replace(status, await read(request, pieces.add));
    } catch (error) {
      replace(status, running.signal.aborted && "Stopped.");
      replace(failure, !running.signal.aborted && problem(error));
    }
    pieces.flush();
    end(failure.hasChildNodes());
    running = null;
    replace(go, action);
  }

  function keydown(event) {
    if (event.key === "Escape") stopIfRunning();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }

  const settings = html(
    "div",
    { class: "row settings" },
    field("Most tokens", maxTokens),
    field("Temperature", temperature),
  );
  const actions = html(
    "div",
    { class: "row spread bottom" },
    html("div", { class: "row" }, go, extra),
    settings,
  );
  const form = html("form", { class: "stack", submit, keydown }, fields, actions, status, failure);
  return { form, close: () => stopIfRunning() };
}

export function tryChat({ name }) {
  const path = `${taskPath(name)}/v1/chat/completions`;
  let messages = [];
  const invitation = html(
    "div",
    { class: "empty" },
    note("Enter sends a message, and Shift+Enter starts a new line."),
  );
  const log = html(
    "div",
    { class: "answer chat", role: "log", "aria-label": "Conversation", tabindex: 0 },
    invitation,
  );
  const keydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.stopPropagation();
    event.preventDefault();
    form.requestSubmit();
  };
  const draft = textArea("Why is the sky blue?", 2, { required: true, keydown });
  const bubble = (role, speaker, text) =>
    html(
      "div",
      { class: `bubble ${role}` },
      html("span", { class: "unseen" }, speaker),
      html("p", { dir: "auto" }, text),
    );

  function begin() {
    const [conversation, question, reply] = [
      messages,
      { role: "user", content: draft.value },
      new Text(),
    ];
    const bubbles = [
      bubble("user", "You: ", question.content),
      bubble("assistant", "Model: ", reply),
    ];
    invitation.remove();
    log.append(...bubbles);
    [draft.value, log.ariaBusy, log.scrollTop] = ["", true, log.scrollHeight];
    return {
      request: { messages: [...conversation, question] },
      write(text) {
        const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        reply.appendData(text);
        if (follows) log.scrollTop = log.scrollHeight;
      },
      // A message that the server refused goes back to the user, and stays out of later requests.
      end(failed) {
        log.ariaBusy = false;
        if (!failed || reply.data)
          return conversation.push(question, { role: "assistant", content: reply.data });
        bubbles.forEach((each) => each.remove());
        draft.value ||= question.content;
      },
    };
  }

  function restart() {
    close();
    messages = [];
    replace(log, invitation);
    draft.focus();
  }

  const { form, close } = generatorForm({
    path,
    fields: field("Message", draft),
    action: "Send",
    extra: button("New chat", restart),
    begin,
  });
  const lastQuestion = () => draft.value || messages.at(-2)?.content || draft.defaultValue;
  const repeat = () =>
    call(path, {
      messages: [{ role: "user", content: lastQuestion() }],
      max_tokens: PROFILE_TOKENS,
    });
  return { element: html("div", { class: "stack" }, log, form), repeat, close };
}

export function tryCompletion({ name }) {
  const path = `${taskPath(name)}/v1/completions`;
  const prompt = textArea("Once upon a time", 6, { required: true });
  const answer = html(
    "section",
    { class: "answer", "aria-label": "Answer" },
    html("div", { class: "empty" }, note("The model's text appears here.")),
  );

  function begin() {
    const reply = new Text();
    replace(answer, html("p", { class: "prose", dir: "auto" }, reply));
    return { request: { prompt: prompt.value }, write: (text) => reply.appendData(text), end() {} };
  }

  const { form, close } = generatorForm({
    path,
    fields: field("Prompt", prompt),
    action: "Complete",
    begin,
  });
  const repeat = () => call(path, { prompt: prompt.value, max_tokens: PROFILE_TOKENS });
  return { element: html("div", { class: "split" }, form, answer), repeat, close };
}
