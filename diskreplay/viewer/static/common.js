// Calls to the server, elements and numbers. Text reaches the page only as text nodes.

export const $ = (id) => document.getElementById(id);
export const LABEL = "label:";
/** What the server last said of the store. */
export const state = { labels: [] };

export async function call(name, body = {}) {
  const headers = { "Content-Type": "application/json" };
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}${location.search}`, request).catch(() => {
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

export function colourKey(text, colour) {
  const key = element("span", { className: "key" }, text);
  key.style.setProperty("--colour", colour);
  return key;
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
  return (size >= 1000 ? IN_FULL : FOUR_DIGITS).format(value + 0); // Not -0
}

const TO_THOUSANDTHS = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });

/** A step's value. A large one keeps its fraction, since a clock changes only there. */
export const reading = (value) =>
  typeof value === "number" && Math.abs(value) >= 100 && Math.abs(value) < 1e19
    ? TO_THOUSANDTHS.format(value)
    : number(value);

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const tick = (value) => ({ true: "✓", false: "✗" })[value] ?? "?";
export const nameOf = (column) => (column.startsWith(LABEL) ? column.slice(LABEL.length) : column);
