// The strip of a model's live throughput and latency.
import { html, svg, update } from "./dom.js";
import { counted, duration, NONE, rate, whole } from "./format.js";
import { added, meanSeconds, TrafficMeter } from "./traffic.js";

// About two minutes.
const READINGS = 60;

function sparkline(values) {
  const peak = Math.max(...values.filter(Number.isFinite), Number.MIN_VALUE);
  const points = values.map((value, i) => [
    (100 * i) / Math.max(values.length - 1, 1),
    29 - 26 * ((value || 0) / peak),
  ]);
  const line = (
    points.length > 1
      ? points
      : [
          [0, 29],
          [100, 29],
        ]
  ).join(" ");
  return svg(
    "svg",
    { class: "sparkline", viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": true },
    svg("polygon", { points: `0,30 ${line} 100,30` }),
    svg("polyline", { points: line }),
  );
}

const tile = (title, value, detail, history) =>
  html(
    "div",
    { class: "card tile" },
    html("h2", {}, title),
    html("strong", {}, value),
    html("span", { class: "faint" }, detail),
    sparkline(history),
  );

// The histogram tells only which of its bounds 95% of the requests stayed within.
function tail({ buckets, successes }, bounds) {
  let within = 0;
  const bucket = buckets.findIndex((count) => (within += count) >= 0.95 * successes);
  if (!successes) return "No answers yet";
  return bucket < bounds.length
    ? `95% within ${duration(bounds[bucket])}`
    : `5% over ${duration(bounds.at(-1))}`;
}

export function activityStrip(name) {
  const meter = new TrafficMeter(name);
  const element = html("section", { class: "tiles", "aria-label": "Live traffic", hidden: true });
  let readings = [];

  function draw({ total, waiting }) {
    const perSecond = (key) => readings.map(({ change, elapsed }) => change[key] / elapsed);
    const now = (key) => rate(perSecond(key).at(-1) ?? 0);
    // Latencies are of the readings on the chart or, if those were idle, since the load.
    const recent = added(readings.map(({ change }) => change).filter((change) => change.successes));
    const timed = recent.successes ? recent : total;
    const queueing = (counts) => counts.queue_seconds / counts.successes;
    update(
      element,
      tile(
        "Requests a second",
        now("successes"),
        `${whole(total.successes)} answered`,
        perSecond("successes"),
      ),
      tile(
        "Mean latency",
        duration(meanSeconds(timed)),
        tail(timed, meter.bounds),
        readings.map(({ change }) => meanSeconds(change)),
      ),
      total.generated_tokens
        ? tile(
            "Tokens a second",
            now("generated_tokens"),
            counted(total.generated_tokens, "token"),
            perSecond("generated_tokens"),
          )
        : tile(
            "Time in the queue",
            timed.successes ? duration(queueing(timed)) : NONE,
            `${whole(waiting)} waiting`,
            readings.map(({ change }) => queueing(change)),
          ),
      tile(
        "Failures a second",
        now("failures"),
        `${whole(total.failures)} failed`,
        perSecond("failures"),
      ),
    );
  }

  async function refresh() {
    const { models, elapsed } = await meter.read();
    const traffic = models.get(name) ?? { total: added([]), change: added([]), waiting: 0 };
    if (Number.isFinite(elapsed))
      readings = [...readings, { change: traffic.change, elapsed }].slice(-READINGS);
    draw(traffic);
  }

  draw({ total: added([]), waiting: 0 });
  return { element, refresh };
}
