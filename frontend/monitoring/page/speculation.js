// How many draft tokens were right, by source. It is hidden if speculation was turned off.

import { byId, count, el, fill, percent, segment } from "./dom.js";

const METHODS = { ngram: "Drafts from the text so far", draft: "Drafts from a draft model" };

// A worker's line. False until it has verified a draft.
export function acceptance({ drafts }) {
  const sum = (field) => Object.values(drafts).reduce((tokens, it) => tokens + it[field], 0);
  const proposed = sum("proposed");
  return proposed > 0 && el("div", "quiet accepted", `${percent(sum("accepted") / proposed)} drafts accepted`);
}

function row([source, { proposed, accepted }]) {
  const words = el("span", "", `${count(accepted)} of ${count(proposed)}`);
  const bar = el("div", "use", words, el("div", "bar", segment("", accepted / proposed)));
  return el("div", `source ${source}`, el("b", "", source), el("span", "number", percent(accepted / proposed)), bar);
}

export function showSpeculation({ speculation: { method, obstacle, drafts } }) {
  const rows = Object.entries(drafts).map(row);
  byId("speculation").hidden = method === "off" && !obstacle && rows.length === 0;
  fill(byId("method"), METHODS[method] ?? "Off");
  const heading = el(
    "div",
    "source heading",
    el("span", "", "Source"),
    el("span", "number", "Accepted"),
    el("span", "use", "Draft tokens since the workers started"),
  );
  fill(byId("drafts"), ...(rows.length ? [heading, ...rows] : [el("p", "empty", obstacle ?? "No drafts yet.")]));
}
