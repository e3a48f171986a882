// The server's models and their names.

import { ask } from "./server.js";

const LONGEST_BASE = 56;
let models = [];
let takenNames = new Set();

export const knownModels = () => models;
export const findModel = (reference) => models.find(({ id, names }) => id === reference || names.includes(reference));

export async function listModels(signal) {
  const listed = [];
  for (let after = ""; after !== null;) {
    const page = await ask(`models?limit=1000&after=${after}`, { signal });
    listed.push(...page.models);
    after = page.next;
  }
  takenNames = new Set(["stats", ...listed.flatMap(({ names }) => names)]);
  // A bundle has no graph of its own to show, and its members are listed.
  models = listed.filter(({ members }) => !members);
}

/** Fails for a name that is in use: clients may rely on it, so the page never moves one. */
export function addName(id, name) {
  const json = { model_id: id, if_model_id: "", warm: false, force: true };
  return ask(`names/${name}`, { method: "PUT", json });
}

export const removeName = (name) => ask(`names/${name}`, { method: "DELETE" });
export const removeModel = (id, force) => ask(`models/${id}?force=${force}`, { method: "DELETE" });

function freeName(text) {
  const plain = text
    .normalize("NFKD")
    .replace(/\p{M}/gu, "")
    .replace(/[^\w.-]+/g, "_");
  const base =
    plain
      .replace(/^[._-]+/, "")
      .slice(0, LONGEST_BASE)
      .replace(/_+$/, "") || "model";
  let name = base;
  for (let number = 2; takenNames.has(name) || findModel(name); number++) name = `${base}-${number}`;
  return name;
}

/** Gives a model that has no name a free one, made from `text`. */
export async function nameAfter(id, text) {
  await listModels();
  const { names } = findModel(id);
  if (names.length) return;
  const name = freeName(text);
  await addName(id, name);
  names.push(name);
}
