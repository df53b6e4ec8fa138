// Where cached prompt tokens come from, and each tier's size and speed. A tier that is off has no row.

import { byId, bytes, count, el, fill, percent, plural, segment, titled } from "./dom.js";

// Empty if all of them were on the device.
export function sources(cachedFrom) {
  const found = Object.entries(cachedFrom).filter(([, tokens]) => tokens > 0);
  if (found.every(([source]) => source === "device")) return "";
  return found.map(([source, tokens]) => `${count(tokens)} from ${source}`).join(", ");
}

function use(used, total, size) {
  if (!total) return el("span", "use");
  const words = el("span", "", el("b", "", percent(used / total)), ` of ${size}`);
  const bar = el("div", "bar", segment("", used / total));
  return titled(`${count(used)} of ${count(total)} blocks`, el("div", "use", words, bar));
}

function copies(noun, made) {
  if (!made) return el("span", "copies");
  const speed = made.bytes_per_s !== null && ` at ${bytes(made.bytes_per_s)}/s`;
  return el("span", "copies", plural(made.done, noun), speed, made.failed > 0 && `, ${count(made.failed)} failed`);
}

export function showCache({ cluster: { cache, workers }, last_minute: minute }) {
  const row = (source, ...cells) => {
    const share = minute.cached_share_by_source?.[source];
    const hits = el("span", "number", share === undefined ? "–" : percent(share));
    return el("div", `source ${source}`, el("b", "", source), hits, ...cells);
  };
  const tier = (name, it) => {
    if (!it) return null;
    const filled = use(it.used_blocks, it.total_blocks, bytes(it.total_bytes));
    return row(name, filled, copies("load", it.loads), copies("store", it.stores));
  };
  const pools = workers.filter((it) => ["ready", "draining"].includes(it.state)).map((it) => it.kv_blocks);
  const sum = (field) => pools.reduce((blocks, pool) => blocks + pool[field], 0);
  const heading = el(
    "div",
    "source heading",
    el("span", "", "Source"),
    titled("Of the last minute's prompt tokens", el("span", "number", "Hits")),
    el("span", "use", "Filled"),
    el("span", "copies", "Copies since the workers started"),
  );
  fill(
    byId("sources"),
    heading,
    row("device", use(sum("pinned") + sum("cached"), sum("total"), plural(sum("total"), "block"))),
    tier("host", cache.host),
    tier("disk", cache.disk),
    cache.pulls && row("peer", use(0, 0), copies("pull", cache.pulls)),
  );
  const moves = [
    minute.hand_overs > 0 && plural(minute.hand_overs, "hand-over"),
    minute.queue_moves > 0 && plural(minute.queue_moves, "queue move"),
  ].filter(Boolean);
  fill(byId("moves"), moves.length > 0 && `${moves.join(", ")} in the last minute`);
}
