// Numbers, times and names as people read them.

const threeDigits = (value) =>
  Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });

export const NONE = "–";

export const whole = (count) => count.toLocaleString("en");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export const rate = (perSecond) =>
  perSecond >= 100 ? whole(Math.round(perSecond)) : perSecond.toFixed(1);

export function scaled(value, unit) {
  const step = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 4);
  return `${threeDigits(value / 1000 ** step)} ${["", ..."kMGT"][step]}${unit}`.trim();
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  if (seconds >= 1) return `${threeDigits(seconds)} s`;
  return seconds >= 1e-3 ? `${threeDigits(seconds * 1e3)} ms` : `${threeDigits(seconds * 1e6)} µs`;
}

const DATES = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "short",
  hourCycle: "h23",
});

export const date = (epochSeconds) => (epochSeconds ? DATES.format(1000 * epochSeconds) : NONE);

// "text-classification" becomes "Text classification".
export const sentence = (name) =>
  name.replaceAll("-", " ").replace(/^./, (first) => first.toUpperCase());

export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
