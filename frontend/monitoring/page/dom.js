// Elements and figures. Every string becomes a text node, so nothing that a server or a model says is markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export function titled(title, node) {
  node.title = title;
  return node;
}

// A piece of a bar, as a share of its length.
export function segment(className, share) {
  const node = el("i", className);
  node.style.width = `${100 * share}%`;
  return node;
}

// Leaves alone what has not changed, and what the reader has selected in order to copy it.
export function fill(parent, ...children) {
  const next = el("div", "", ...children);
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && parent.contains(selection.anchorNode);
  if (!isSelected && next.innerHTML !== parent.innerHTML) parent.replaceChildren(...next.childNodes);
}

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const count = (value) => whole.format(value);
export const amount = (value) => (value >= 1e4 ? short : value >= 100 ? whole : rough).format(value);
export const percent = (share) => `${count(100 * share)}%`;
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms >= 999.5) return `${rough.format(ms / 1000)} s`;
  return `${ms >= 10 ? count(ms) : Number(ms.toFixed(1))} ms`;
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let power = 0;
  while (value >= 999.5 * 1000 ** power && power < units.length - 1) power++;
  return `${rough.format(value / 1000 ** power)} ${units[power]}`;
}

export function ago(seconds) {
  const [size, unit] = seconds < 100 ? [1, "s"] : seconds < 6000 ? [60, "min"] : [3600, "h"];
  return `${count(seconds / size)} ${unit} ago`;
}

// The least round number that is at least `value`.
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * (1 - 1e-9));
}
