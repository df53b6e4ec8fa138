// The latest requests, each as a bar of its stages.

import { sources } from "./cache.js";
import { ago, byId, count, duration, el, fill, percent, plural, roundUp, segment, titled } from "./dom.js";

export const STAGES = ["frontend", "queue", "prefill", "transfer", "decode"];
const SHOWN = 12;

const totalMs = (timing) => STAGES.reduce((sum, stage) => sum + timing[`${stage}_ms`], 0);
export const path = (timing) => [timing.prefill_worker, timing.decode_worker].filter(Boolean).join(" → ");

// Time runs by its square root. On an even scale, decode would leave the other stages too thin to see.
const place = (ms, topMs) => Math.sqrt(ms / topMs);

function bar(timing, topMs) {
  let start = 0;
  const pieces = STAGES.filter((stage) => timing[`${stage}_ms`] > 0).map((stage) => {
    const from = place(start, topMs);
    start += timing[`${stage}_ms`];
    return segment(stage, place(start, topMs) - from);
  });
  const title = STAGES.map((stage) => `${stage} ${duration(timing[`${stage}_ms`])}`).join(", ");
  return titled(title, el("div", "stages", ...pieces));
}

// A quarter of the length is a sixteenth of the time, and so on.
function axis(topMs) {
  const ticks = [1, 2, 3, 4].map((quarters) => el("span", "", duration(topMs * (quarters / 4) ** 2)));
  return el("div", "axis", ...ticks);
}

function row(request, topMs, isShared) {
  const { outcome, hand_overs: handOvers, prompt_tokens: prompt } = request;
  const migrations = request.migrations - handOvers; // Only these followed a loss.
  const cached = `${percent(request.cached_tokens / (prompt || 1))} of the prompt was cached`;
  const mood = outcome === "cancelled" ? "" : "bad";
  const tokens = `${count(prompt)} → ${count(request.output_tokens)}`;
  return el(
    "div",
    "request",
    el("span", "quiet when", ago(request.age_s)),
    titled(`${request.id} (${request.api})`, el("code", "quiet", request.id)),
    isShared && titled(request.priority, el("span", "owner", request.tenant)),
    el("span", "path", path(request)),
    titled([cached, sources(request.cached_from)].filter(Boolean).join(": "), el("span", "number", tokens)),
    el(
      "div",
      "lane",
      bar(request, topMs),
      el(
        "span",
        "notes",
        handOvers > 0 && el("span", "chip", plural(handOvers, "hand-over")),
        migrations > 0 && el("span", "chip warn", plural(migrations, "migration")),
        outcome !== "ok" && el("span", `chip ${mood}`, outcome),
      ),
    ),
    el("span", "number", duration(totalMs(request))),
  );
}

export function showRequests({ recent, last_minute: minute }) {
  const ended = Object.entries(minute.outcomes).map(([outcome, number]) => `${count(number)} ${outcome}`);
  fill(byId("outcomes"), ended.length > 0 && `${ended.join(", ")} in the last minute`);
  const shown = recent.slice(0, SHOWN);
  if (!shown.length) return fill(byId("recent"), el("p", "empty", "None yet. Try a prompt."));
  const topMs = 16 * roundUp(Math.max(1, ...shown.map(totalMs)) / 16);
  const isShared = shown.some((request) => request.tenant);
  byId("recent").className = isShared ? "shared" : "";
  const heading = el(
    "div",
    "request heading",
    el("span", "when", "Ended"),
    el("code", "", "Request"),
    isShared && el("span", "owner", "Tenant"),
    el("span", "path", "Workers"),
    el("span", "number", "Tokens"),
    axis(topMs),
    el("span", "number", "Total"),
  );
  fill(byId("recent"), heading, ...shown.map((request) => row(request, topMs, isShared)));
}
