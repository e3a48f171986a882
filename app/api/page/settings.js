// The settings of a run: which value each has, where that came from, and saving them with the model.

import { Activity, Loader } from "./activity.js";
import { address, amend, mirror, picked } from "./address.js";
import { byId, fill, option } from "./dom.js";
import { counted } from "./format.js";
import { ask } from "./server.js";

/** The choice of task that asks for the output tensors as they are. */
export const RAW = "tensors";
const SOURCES = {
  request: "set here",
  saved: "saved with the model",
  metadata: "from the model's file",
  default: "the default",
};
const NAMES = [
  "task",
  "labels",
  "vocabulary",
  "mean",
  "std",
  "resize",
  "antialias",
  "white",
  "sample_rate",
  "hop",
  "top_k",
  "scores",
  "threshold",
  "iou",
  "anchors",
];
// The settings that are picked as files, each with the word for one of its entries.
const ENTRIES = { labels: "label", vocabulary: "token" };
const UNSET = {
  task: "the file does not tell it",
  sample_rate: "not set: give the rate that the model was trained at",
};

const loading = new Loader("settings-status");
const saving = new Activity("save-status", "Saving…");
const form = byId("settings");
const pickers = Object.keys(ENTRIES).map((name) => byId(name));
// `resolved` has what the last prediction told of the values that are neither set nor saved.
let [model, saved, resolved, onChange] = [null, null, {}, null];

export const isLoaded = () => saved !== null;

function layers() {
  const files = pickers.filter(({ files }) => files.length).map(({ id, files }) => [id, files[0]]);
  const stated = Object.entries({ ...model.metadata, task: model.task }).filter(([, value]) => value !== null);
  return [
    ["request", { ...address(), ...Object.fromEntries(files) }],
    ["saved", saved ?? {}],
    ...["default", "metadata"].map((source) => [source, resolved[source] ?? {}]),
    ["metadata", Object.fromEntries(stated)],
  ];
}

function firstOf(layers, name) {
  const [source, values] = layers.find(([, values]) => name in values) ?? [];
  return source && { value: values[name], source };
}

/** `{value, source}` of a setting, or undefined if it has none. */
export const inUse = (name) => firstOf(layers(), name);

/** A model whose file does not tell its task shows its tensors, unless it is given labels. */
const untoldTask = () => (inUse("labels") && model.tasks.includes("classification") ? "classification" : RAW);

export const task = () => inUse("task")?.value ?? untoldTask();

/** The settings that are set on the page, as texts, with the labels and the vocabulary as files. */
export const requested = () => picked(layers()[0][1], NAMES);

function written(name, value) {
  if (!(name in ENTRIES)) return [value].flat().join(", ");
  return value?.name ?? (value ? counted(value.length, ENTRIES[name]) : "");
}

export function cited(name, { value, source }) {
  const isCounted = name in ENTRIES && Array.isArray(value);
  return [!isCounted && name, written(name, value), `(${SOURCES[source]})`].filter(Boolean).join(" ");
}

/** Notes which values a prediction used, and returns them as `[name, {value, source}]`. */
export function learnFrom({ settings, sources, task }) {
  const values = { ...settings, task, labels: inUse("labels")?.value, vocabulary: inUse("vocabulary")?.value };
  const used = Object.entries(sources).map(([name, source]) => [name, { value: values[name], source }]);
  resolved = {};
  for (const [name, { value, source }] of used) if (name !== "task") (resolved[source] ??= {})[name] = value;
  showFields();
  return used;
}

function showFields() {
  const takes = model.takes ? [model.takes] : ["image", "audio"];
  const traits = [task(), ...takes];
  if (model.tasks.some((each) => !["embedding", "image"].includes(each))) traits.push("labelled");
  for (const label of form.querySelectorAll("[data-setting]")) {
    const { setting: name, shownFor } = label.dataset;
    const [used, inherited, field] = [
      inUse(name),
      firstOf(layers().slice(1), name),
      label.querySelector("input, select"),
    ];
    const applies = !shownFor || shownFor.split(" ").some((trait) => traits.includes(trait));
    label.hidden = !applies && !["request", "saved"].includes(used?.source);
    const blank = inherited ? written(name, inherited.value) : "";
    if (field.options) fill(field.options[0], blank || (name === "task" ? untoldTask() : "default"));
    else field.placeholder = blank;
    const origin = used ? SOURCES[used.source] : (UNSET[name] ?? "not set");
    fill(
      label.querySelector("small"),
      name in ENTRIES && used?.value ? `${written(name, used.value)}, ${origin}` : origin,
    );
  }
  byId("forget").hidden = !Object.keys(saved ?? {}).length;
  for (const { id, files } of pickers) byId(`no-${id}`).hidden = !files.length;
}

/** Calls `changed` once the saved settings are known, and whenever they change. */
export function offerSettings(offered, changed) {
  if (offered.id !== model?.id) {
    [saved, resolved] = [null, {}];
    for (const picker of pickers) picker.value = "";
    saving.cancel();
    fill(
      form.elements.task,
      option(""),
      offered.tasks.map((each) => option(each)),
      option(RAW),
    );
    form.elements.task.value = address().task ?? "";
  }
  [model, onChange] = [offered, changed];
  showFields();
  loading.ensure([model.id], async (signal) => {
    saved = await ask(`models/${model.id}/settings`, { signal });
    onChange();
  });
}

function parsed(name, text) {
  if (["task", "resize", "scores"].includes(name)) return text;
  if (name === "antialias") return text === "true";
  const numbers = text
    .split(/[\s,[\]]+/)
    .filter(Boolean)
    .map(Number);
  const isList = ["mean", "std", "anchors"].includes(name);
  if (!numbers.every(Number.isFinite) || (!isList && numbers.length !== 1)) {
    throw new Error(
      `The setting ${name} is ${text}: give ${isList ? "numbers with commas between them" : "one number"}.`,
    );
  }
  return isList ? numbers : numbers[0];
}

async function save(signal) {
  const [{ labels, vocabulary, ...texts }, route] = [requested(), `models/${model.id}/settings`];
  if (texts.task === RAW) delete texts.task;
  const changes = Object.fromEntries(Object.entries(texts).map(([name, text]) => [name, parsed(name, text)]));
  if (task() !== RAW && !inUse("task")) changes.task = task();
  const body = new FormData();
  // Another user may have saved settings since these were read, and a PUT replaces them all.
  body.set("settings", JSON.stringify({ ...(await ask(route, { signal })), ...changes }));
  if (labels) body.set("labels", labels);
  if (vocabulary) body.set("vocabulary", vocabulary);
  saved = await ask(route, { method: "PUT", body, signal });
  for (const picker of pickers) picker.value = "";
  amend(Object.fromEntries(Object.keys(texts).map((name) => [name, ""])));
}

async function forget(signal) {
  saved = await ask(`models/${model.id}/settings`, { method: "PUT", json: {}, signal });
  form.dispatchEvent(new Event("forgotten"));
  onChange();
}

mirror(form);
for (const picker of pickers) {
  picker.addEventListener("change", () => onChange());
  byId(`no-${picker.id}`).addEventListener("click", () => {
    picker.value = "";
    onChange();
  });
}
byId("save").addEventListener("click", () => saving.run(save));
byId("forget").addEventListener(
  "click",
  () => confirm("Remove the settings and labels that are saved with this model?") && saving.run(forget),
);
