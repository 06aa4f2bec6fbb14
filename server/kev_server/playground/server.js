// Calls to the server.

import { state, update } from "./state.js";

export const ROOT = new URL(".", location.href).href.slice(0, -1);
const STATUS_TIMEOUT_MS = 5000;

// Resolves to {body, headers}. An error has the response's `status`, and a 422's has its `details`.
export async function call(path, { body, signal }) {
  const headers = { "content-type": "application/json", ...(state.key && { authorization: `Bearer ${state.key}` }) };
  const response = await fetch(ROOT + path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const json = await response.json().catch(() => null);
  if (response.ok && json) return { body: json, headers: response.headers };
  const details = Array.isArray(json?.detail) ? json.detail : [];
  const message = json?.detail?.message ?? details[0]?.msg ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, details });
}

// Asks the server how it is and what it serves.
export async function checkServer() {
  const { key } = state;
  let server;
  try {
    const { models } = (await call("/v1/models", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).body;
    server = { status: "ready", cards: [...new Map(models.map((card) => [card.run, summary(card)])).values()] };
  } catch ({ status, message }) {
    server = { status: status === 401 ? "locked" : "down", message, keyRefused: Boolean(key), cards: state.server.cards };
  }
  if (key === state.key && JSON.stringify(server) !== JSON.stringify(state.server)) update({ server });
}

// Without the counters, which change with every request.
function summary({ run, fingerprint, demo, description, bits, dtype, device }) {
  const where = `${bits ? `${bits}-bit` : dtype} on the ${device === "cpu" ? "CPU" : "GPU"}`;
  return { run, fingerprint, where, warning: demo ? description : "" };
}
