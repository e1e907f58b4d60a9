// Calls to the server, elements, numbers and charts. Text reaches the page only as text nodes.

export const $ = (id) => document.getElementById(id);
export const LABEL = "label:";
export const COLOURS = [
  "#2f6fde",
  "#e8862e",
  "#2a9d73",
  "#d1495b",
  "#8a63c9",
  "#12a5b8",
  "#b99a1c",
  "#77808f",
];

export async function call(name, body = {}) {
  const headers = { "Content-Type": "application/json" };
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}`, request).catch(() => {
    throw new Error("The viewer does not answer. Is `diskreplay view` still running?");
  });
  if (response.status === 403) {
    throw new Error("This address has expired. Open the one that `diskreplay view` printed.");
  }
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves the options alone if they are the same, since replacing them closes an open menu. */
export function setOptions(parent, pairs, value = parent.value) {
  if (parent.dataset.options !== JSON.stringify(pairs)) {
    parent.dataset.options = JSON.stringify(pairs);
    parent.replaceChildren(...pairs.map(([value, text]) => element("option", { value }, text)));
  }
  if (pairs.some(([own]) => own === value)) parent.value = value;
}

export function notice(target, text, tone = "") {
  Object.assign(target, { hidden: !text, textContent: text, className: `notice ${tone}` });
}

let toastTimer;
export function toast(text, tone = "") {
  Object.assign($("toast"), { hidden: false, textContent: text, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), tone ? 8000 : 3000);
}

const IN_FULL = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

/** As the commands print it. JSON has no NaN or infinity, so those come as strings. */
export function number(value) {
  if (typeof value !== "number") return String(value ?? "–");
  const size = Math.abs(value);
  if (size >= 1e12 || (size && size < 1e-4)) return value.toExponential(2);
  return (size >= 1000 ? IN_FULL : FOUR_DIGITS).format(value);
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const nameOf = (column) => (column.startsWith(LABEL) ? column.slice(LABEL.length) : column);

/** Typed text as a value of this kind or, for a new label, of the kind that it looks like. */
export function parse(text, kind) {
  if (kind === "text") return text;
  const bool = { true: true, yes: true, false: false, no: false }[text.toLowerCase()];
  if (typeof bool === "boolean" && kind !== "number") return bool;
  if (text && Number.isFinite(Number(text)) && kind !== "bool") return Number(text);
  if (kind) throw new Error(`"${text}" is not ${kind === "bool" ? "true or false" : "a number"}.`);
  return text;
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
const tick = (value) =>
  Math.abs(value) < 1000 || Math.abs(value) >= 1e12
    ? number(value)
    : COMPACT.format(value).replace("K", "k");
const WHOLE = Array.from({ length: 48 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));
const AXIS = {
  stroke: "#5b6472",
  font: "11px system-ui, sans-serif",
  gap: 2,
  ticks: { stroke: "#c9ced6", width: 1, size: 3 },
  values: (_, ticks) => ticks.map(tick),
};

function padded(_, low, high) {
  const isFlat = high - low <= 1e-9 * Math.abs(low);
  const margin = isFlat ? Math.abs(low) / 20 || 0.5 : (high - low) / 12;
  return low === null ? [0, 1] : [low - margin, high + margin];
}

/** A chart in the report's style that fills `parent`, in place of any that was there. */
export function chart(parent, series, data, range, options = {}) {
  parent.chart?.destroy();
  const size = () => ({ width: parent.clientWidth || 1, height: parent.clientHeight || 1 });
  const axes = [
    { ...AXIS, size: 20, space: 60, incrs: WHOLE, grid: { show: false } },
    { ...AXIS, size: 58, space: 20, grid: { stroke: "#edf0f4", width: 1 } },
  ];
  const style = {
    axes,
    padding: [6, 12, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: () => range }, y: { range: padded } },
  };
  if (!parent.chart) new ResizeObserver(() => parent.chart.setSize(size())).observe(parent);
  parent.replaceChildren();
  parent.chart = new uPlot(
    { ...style, ...size(), ...options, series: [{}, ...series] },
    data,
    parent,
  );
  return parent.chart;
}
