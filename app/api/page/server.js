import { byId } from "./dom.js";

export async function ask(path, options = {}) {
  const key = byId("key").value.trim();
  const reply = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (reply.ok) return reply.json();
  if (reply.status === 401) {
    byId("access").hidden = false;
    throw new Error(key ? "That key is not valid." : "This server needs an API key: enter one above.");
  }
  throw new Error((await reply.json().catch(() => ({}))).detail ?? `The server answered ${reply.status}.`);
}

export async function everyModel() {
  const models = [];
  for (let after = ""; after !== null; ) {
    const page = await ask(`models?limit=1000&after=${after}`);
    models.push(...page.models);
    after = page.next;
  }
  return models;
}

export const settings = () => Object.fromEntries([...new FormData(byId("settings"))].filter(([, value]) => value));
