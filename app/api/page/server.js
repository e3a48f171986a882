// Requests to the server. Every path is relative, so that the page works behind a proxy's prefix.

const RETRY_MS = 1500;
const KEY = "litesplit.key";
let isDown = false;

/** Fires `down` and `up` as the server stops and starts answering, and `unauthorized` when it refuses the key. */
export const connection = new EventTarget();

export class ServerError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export const apiKey = () => sessionStorage.getItem(KEY) ?? "";
export const setApiKey = (key) => sessionStorage.setItem(KEY, key);

async function waitForServer() {
  isDown = true;
  connection.dispatchEvent(new Event("down"));
  while (isDown) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    isDown = await fetch("healthz").then(
      (reply) => !reply.ok,
      () => true,
    );
  }
  connection.dispatchEvent(new Event("up"));
}

function unreachable() {
  if (!isDown) waitForServer();
  const message = "The request did not get through: try again. A file that has changed on disk must be chosen anew.";
  return new ServerError(message, "unreachable");
}

async function refusal(reply) {
  const { detail, code } = await reply.json().catch(() => ({}));
  // A proxy answers so, in its own words, for a server that is not there.
  if (!code && [502, 503].includes(reply.status)) return unreachable();
  if (reply.status === 401) connection.dispatchEvent(new Event("unauthorized"));
  return new ServerError(detail ?? `The server, or a proxy before it, answered ${reply.status}.`, code);
}

/** The reply's JSON, or what `read` makes of it. Throws a `ServerError`, or the signal's reason once it is aborted. */
export async function ask(path, { json, read = (reply) => reply.json(), ...options } = {}) {
  const headers = {
    ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }),
    ...(json && { "Content-Type": "application/json" }),
  };
  try {
    const reply = await fetch(path, { body: JSON.stringify(json), ...options, headers });
    if (!reply.ok) throw await refusal(reply);
    const content = reply.status === 204 ? null : await read(reply);
    options.signal?.throwIfAborted();
    return content;
  } catch (error) {
    throw error instanceof TypeError ? unreachable() : error;
  }
}

export const modelContent = (id) => ask(`models/${id}/content`, { read: (reply) => reply.blob() });
