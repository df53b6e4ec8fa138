// Four cards: the last minute's figure, over a plot of the last few. Pointing at a plot shows that moment's figure.

import { ago, amount, byId, duration, el, fill, percent, roundUp } from "./dom.js";

const SIZE = 100; // Of a plot's own coordinates, which are stretched to fit.

function rate(title, hue, field, aside) {
  return {
    title,
    hue,
    format: amount,
    lines: { main: (traffic) => traffic[field] },
    figure: (traffic) => [amount(traffic[field]), "/s", aside(traffic)],
  };
}

function latency(title, hue, field) {
  return {
    title,
    hue,
    format: duration,
    lines: { tail: (traffic) => traffic[field]?.p99_ms, main: (traffic) => traffic[field]?.p50_ms },
    figure({ [field]: spread }) {
      if (!spread) return ["–", "", ""];
      const [number, unit] = duration(spread.p50_ms).split(" ");
      return [number, `${unit} p50`, el("span", "dashed", `p99 ${duration(spread.p99_ms)}`)];
    },
  };
}

const CARDS = [
  rate("Prompt tokens", "prefill", "prompt_tokens_per_s", (traffic) =>
    traffic.cached_share === null ? "" : `${percent(traffic.cached_share)} cached`,
  ),
  latency("Time to first token", "prefill", "first_token"),
  rate("Output tokens", "decode", "output_tokens_per_s", (traffic) => `${amount(traffic.requests_per_s)} req/s`),
  latency("Time between tokens", "decode", "inter_token"),
];

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// The stretches that have values, as points. A latency has none while nothing is served.
function stretches(values, top) {
  const all = [[]];
  values.forEach((value, index) => {
    if (value === undefined) all.push([]);
    else all.at(-1).push([(SIZE * index) / (values.length - 1), SIZE * (1 - value / top)]);
  });
  return all.filter((points) => points.length);
}

function paths(name, values, top) {
  const all = stretches(values, top);
  // "h0" gives a lone point its dot.
  const line = svg("path", { class: `line ${name}`, d: all.map((points) => `M${points.join("L")}h0`).join("") });
  const areas = all.map((points) => `M${points[0][0]},${SIZE}L${points.join("L")}V${SIZE}Z`);
  return [svg("path", { class: `area ${name}`, d: areas.join("") }), line];
}

function makeCard(card) {
  const [period, figure, scale, span] = ["quiet", "figure", "scale", "span"].map((name) => el("div", name));
  const canvas = svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  const plot = el("div", "plot", canvas, scale);
  const head = el("div", "head", el("h2", "", card.title), period);
  byId("plots").append(el("div", `card ${card.hue}`, head, figure, plot, span));
  let status = null;
  let pointed = null; // A share of the plot's width.

  function draw() {
    const { history, history_step_s: step } = status;
    const lines = Object.entries(card.lines).map(([name, read]) => [name, history.map(read)]);
    const top = roundUp(Math.max(1, ...lines.flatMap(([, values]) => values.map((value) => value ?? 0))));
    canvas.replaceChildren(...lines.flatMap(([name, values]) => paths(name, values, top)));
    const index = pointed === null ? null : Math.round(pointed * (history.length - 1));
    if (index !== null) {
      canvas.append(svg("path", { class: "cursor", d: `M${(SIZE * index) / (history.length - 1)},0V${SIZE}` }));
    }
    const [number, unit, aside] = card.figure(history[index] ?? status.last_minute);
    fill(figure, el("strong", "", number), el("span", "quiet", unit), el("span", "quiet aside", aside));
    fill(period, index === null ? "last minute" : ago((history.length - index) * step));
    fill(scale, card.format(top));
    fill(span, el("span", "", ago(history.length * step)), el("span", "", "now"));
  }

  function point(share) {
    pointed = share;
    draw();
  }

  plot.addEventListener("pointermove", (event) => {
    const { left, width } = plot.getBoundingClientRect();
    point(Math.min(1, Math.max(0, (event.clientX - left) / width)));
  });
  plot.addEventListener("pointerleave", () => point(null));
  return (latest) => {
    status = latest;
    draw();
  };
}

const updates = CARDS.map(makeCard);

export function showPlots(status) {
  for (const update of updates) update(status);
}
