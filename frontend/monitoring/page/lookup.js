// The box that finds a recent request by either of its ids.

import { sources } from "./cache.js";
import { ago, byId, count, duration, el, plural } from "./dom.js";
import { STAGES, path } from "./requests.js";
import { call } from "./server.js";
import { MOODS } from "./tenants.js";

const TIMEOUT_MS = 10_000;
const ID = /^(?!\.\.?$)[\w.:=/+-]{1,128}$/; // A URL's path cannot end in `.` or `..`.

let latest = 0; // An answer that a later question has overtaken is dropped.

const span = (words) => words && el("span", "", words);
const field = (name, ...parts) => [el("dt", "", name), el("dd", "", ...parts)];

function work(request) {
  const { hand_overs: handOvers, migrations } = request;
  const stage = (name) => el("span", `key ${name}`, name, el("b", "", duration(request[`${name}_ms`])));
  return [
    ...field(
      "Tokens",
      span(`${count(request.prompt_tokens)} in, ${count(request.output_tokens)} out`),
      span(`${count(request.cached_tokens)} cached`),
      span(sources(request.cached_from)),
    ),
    ...field(
      "Workers",
      span(path(request) || "none"),
      handOvers > 0 && el("span", "chip", plural(handOvers, "hand-over")),
      migrations > handOvers && el("span", "chip warn", plural(migrations - handOvers, "migration")),
    ),
    ...field("Time", el("b", "", duration(request.duration_ms)), ...STAGES.map(stage)),
  ];
}

function card(request) {
  const { outcome, cause, reply_id: replyId } = request;
  return el(
    "dl",
    "record",
    ...field("Ids", el("code", "", request.id), replyId && el("code", "", replyId)),
    ...field("Route", span(`${request.method} ${request.route} on ${request.frontend}`)),
    ...(request.tenant ? field("Tenant", span(request.tenant), span(request.priority)) : []),
    ...(request.adapter ? field("Adapter", span(request.adapter)) : []),
    ...field(
      "Outcome",
      el("span", `chip ${MOODS[outcome] ?? "bad"}`, outcome),
      span(cause !== outcome && cause),
      span(request.status && `HTTP ${request.status}`),
      span(outcome !== "running" && ago(request.age_s)),
    ),
    ...(replyId ? work(request) : field("Time", el("b", "", duration(request.duration_ms)))),
  );
}

async function find(id) {
  if (!ID.test(id)) return [el("p", "bad", "An id has up to 128 letters, digits and _.:=/+-")];
  try {
    const answer = await call(`requests/${encodeURIComponent(id)}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const { requests, is_complete: isComplete } = await answer.json();
    const gap = isComplete ? [] : [el("p", "warn", "A frontend did not answer, and may have more.")];
    return [...requests.map(card), ...gap];
  } catch (error) {
    if (!error.status) return [el("p", "bad", "The server does not answer.")];
    return [el("p", error.status === 404 ? "quiet" : "bad", error.message)];
  }
}

byId("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const turn = ++latest;
  const shown = await find(byId("wanted").value.trim());
  if (turn === latest) byId("found").replaceChildren(...shown);
});

byId("wanted").addEventListener("input", () => {
  if (byId("wanted").value) return;
  latest++;
  byId("found").replaceChildren();
});

byId("recent").addEventListener("click", ({ target }) => {
  if (!target.matches(".request:not(.heading) code")) return;
  byId("wanted").value = target.textContent;
  byId("lookup").requestSubmit();
});
