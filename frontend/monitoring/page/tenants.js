// Each tenant's usage. The card is hidden without a tenants file.

import { amount, byId, count, duration, el, fill, percent, plural, titled } from "./dom.js";

// A tenant's own limit is no fault of the cluster's, and an overload is.
export const MOODS = { ok: "good", running: "note", cancelled: "", invalid: "", limited: "warn" };

const number = (words) => el("td", "number", words);
const spread = (latency) => number(latency ? `${duration(latency.p50_ms)} · ${duration(latency.p99_ms)}` : "–");

function row(tenant) {
  const minute = tenant.last_minute;
  const chip = ([outcome, ended]) => el("span", `chip ${MOODS[outcome] ?? "bad"}`, `${count(ended)} ${outcome}`);
  const share = tenant.priority ? `${tenant.priority} · weight ${amount(tenant.weight)}` : "removed";
  const whole = `${plural(tenant.requests, "request")}, and ${count(tenant.cached_tokens)} cached prompt tokens`;
  return el(
    "tr",
    "tenant",
    el("td", "", el("b", "", tenant.name)),
    el("td", "quiet", share),
    number(count(tenant.open_requests)),
    el("td", "", ...Object.entries(minute.outcomes).map(chip)),
    number(amount(minute.prompt_tokens_per_s)),
    number(minute.cached_share === null ? "–" : percent(minute.cached_share)),
    number(amount(minute.output_tokens_per_s)),
    spread(minute.first_token),
    spread(minute.duration),
    titled(whole, number(`${amount(tenant.prompt_tokens)} → ${amount(tenant.output_tokens)}`)),
  );
}

export function showTenants({ tenants }) {
  byId("tenants").hidden = tenants.length === 0;
  const figure = (words) => el("th", "number", words);
  const heading = el(
    "tr",
    "",
    el("th", "", "Tenant"),
    el("th", "", "Class"),
    figure("Open"),
    el("th", "", "Requests"),
    ...["Prompt tokens/s", "Cached", "Output tokens/s", "First token, p50 · p99", "Total, p50 · p99"].map(figure),
    titled("Prompt and output tokens, since the frontends started", figure("Tokens so far")),
  );
  fill(byId("usage"), el("table", "", heading, ...tenants.map(row)));
}
