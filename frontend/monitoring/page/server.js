// Requests to the frontend. Paths are relative, so the page also works under a proxy's prefix.

let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {
  // The browser forbids storage, so the key lasts until the page is reloaded.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem("key", value);
  } catch {
    // As above.
  }
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options) {
  // A header is bytes, and the server reads the key as UTF-8.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  if (options.body) headers["content-type"] = "application/json";
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `HTTP ${response.status}`);
}
