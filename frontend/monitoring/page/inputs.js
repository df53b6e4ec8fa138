// The workers' slots for adapters, and their caches of image embeddings. It is hidden if they have neither.

import { amount, byId, count, duration, el, fill, percent, plural, segment, titled } from "./dom.js";

// A worker's line.
export function held({ adapters, images }) {
  const words = [
    adapters && `adapters ${adapters.filled} of ${adapters.slots}`,
    images && `image cache ${percent(images.used_tokens / images.total_tokens)}`,
  ].filter(Boolean);
  return words.length > 0 && titled(adapters?.resident.join(", ") ?? "", el("div", "quiet held", words.join(" · ")));
}

function jobs(noun, { done, failed, mean_ms: ms }) {
  return `${plural(done, noun)}${ms === null ? "" : ` of ${duration(ms)}`}${failed ? `, ${count(failed)} failed` : ""}`;
}

function row(name, share, filled, ...notes) {
  const use = el("div", "use", el("span", "", filled), el("div", "bar", segment("", share)));
  return el("div", `source ${name}`, el("b", "", name), use, el("span", "copies", notes.filter(Boolean).join(" · ")));
}

function adapterRow({ slots, filled, in_use: inUse, resident, loads }) {
  const words = `${count(filled)} of ${plural(slots, "slot")}, ${count(inUse)} in use`;
  return row("adapters", filled / slots, words, jobs("load", loads), resident.join(", "));
}

function imageRow({ total_tokens: total, used_tokens: used, hits, encodes }) {
  const words = `${percent(used / total)} of ${amount(total)} tokens`;
  return row("images", used / total, words, jobs("encode", encodes), plural(hits, "hit"));
}

export function showInputs({ adapters, images, image_obstacle: obstacle }) {
  byId("inputs").hidden = !adapters && !images && !obstacle;
  const textOnly = obstacle && el("p", "empty", `Images are off: ${obstacle}`);
  fill(byId("held"), adapters && adapterRow(adapters), images && imageRow(images), textOnly);
}
