// The view that runs a model. A result is shown only while the model, inputs and settings are those that made it.

import { Activity } from "./activity.js";
import { address, picked, plan } from "./address.js";
import { byId, fill, html, note, onSubmit, option, warning } from "./dom.js";
import { counted, modelLabel, number } from "./format.js";
import { giveFiles, offerInputs, readInputs } from "./inputs.js";
import { predictionViews } from "./predictions.js";
import { ask } from "./server.js";
import { RAW, cited, inUse, isLoaded, learnFrom, offerSettings, requested, task } from "./settings.js";
import { tensorViews } from "./tensor-views.js";
import { encoded, hasBinaryForm, widenedNpy } from "./tensors.js";

const MOST_EARLIER = 5;
const FOR_FILES = ["mean", "std", "resize", "antialias", "white", "sample_rate", "hop"];
const running = new Activity("run-status", "Running…");
const signatureField = byId("settings").elements.signature;
let [model, inputsKey, settingsKey] = [null, null, null];

const signature = () => model.signatures.find(({ key }) => key === address().signature) ?? model.signatures[0];
const runFields = () => ({ ...plan(), ...picked(address(), ["precision"]), signature: signature().key });

/** Stops a run that is under way, and moves the result among the earlier ones. */
function retire() {
  running.cancel();
  const earlier = byId("earlier-results");
  fill(earlier, [...byId("result").children, ...earlier.children].slice(0, MOST_EARLIER));
  byId("earlier").hidden = !earlier.children.length;
}

export function showRun(shown) {
  if (shown.id !== model?.id) {
    for (const part of ["result", "earlier-results"]) fill(byId(part));
    const [first, ...others] = shown.signatures;
    fill(
      signatureField,
      option("", first.key),
      others.map(({ key }) => option(key)),
    );
    signatureField.value = address().signature ?? "";
    signatureField.parentElement.hidden = !others.length;
  }
  model = shown;
  offerSettings(model, () => showRun(model));
  const problem = model.problem ?? signature().problem;
  fill(byId("run-problem"), problem && warning(problem));
  byId("run-form").hidden = !isLoaded();
  byId("run-button").disabled = Boolean(problem);
  const isText = model.takes === "text" && task() !== RAW;
  const inputs = JSON.stringify([model.id, signature().key, isText]);
  const settings = JSON.stringify([inputs, runFields(), requested(), requested().labels?.name, requested().vocabulary?.name]);
  if (inputs !== inputsKey) offerInputs(signature(), model.takes, isText);
  if (settings !== settingsKey) retire();
  [inputsKey, settingsKey] = [inputs, settings];
}

/** Takes dropped files as inputs while this view is open, unless they are named as models are. */
export const takeInputs = (files) =>
  !byId("run").hidden && !files.some(({ name }) => /\.(tflite|task|lite|tfl|zip)$/i.test(name)) && giveFiles(files);

function formOf(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.set(name, value);
  return body;
}

async function predict(inputs, signal) {
  const body = formOf({ ...runFields(), ...requested(), ...(!inUse("task") && { task: task() }) });
  inputs.forEach(({ name, files, tensor, text }, position) => {
    if (text) return body.append("text", text);
    for (const file of files ?? [new File([widenedNpy(tensor)], name)]) body.append(position ? name : "file", file);
  });
  const reply = await ask(`models/${model.id}/predict`, { method: "POST", body, signal });
  const unused =
    reply.unused.length > 0 && warning(`These settings had no effect: ${reply.unused.join(", ")}.`);
  const views = await predictionViews(reply, inputs[0].files ?? []);
  signal.throwIfAborted();
  return { execution: reply.execution, used: learnFrom(reply), views: [unused, views] };
}

/** Whether the file is an .npy or an .npz, to which no setting applies. */
const isArray = async (file) => /^(.NUMPY|PK)/.test(await file.slice(0, 6).text());

async function infer(inputs, signal) {
  const [withFiles, withTensors] = [inputs.filter(({ files }) => files), inputs.filter(({ tensor }) => tensor)];
  const areArrays = await Promise.all(withFiles.flatMap(({ files }) => files.map(isArray)));
  const hasMedia = areArrays.includes(false);
  const used = (hasMedia ? FOR_FILES : [])
    .map((name) => [name, inUse(name)])
    .filter(([, setting]) => setting?.value);
  const sent = used.filter(([, { source }]) => source === "request");
  const body = formOf({
    ...runFields(),
    ...Object.fromEntries(sent.map(([name, { value }]) => [name, `${value}`])),
    model_id: model.id,
    output_encoding: signature().outputs.every(hasBinaryForm) ? "b64" : "list",
    inputs: JSON.stringify(Object.fromEntries(withTensors.map(({ name, tensor }) => [name, encoded(tensor)]))),
  });
  for (const { name, files } of withFiles) for (const file of files) body.append(name, file);
  const isRateUnknown = model.takes === "audio" && hasMedia && !inUse("sample_rate");
  const caution =
    isRateUnknown &&
    warning("No sample rate is set, so a recording was not resampled. Set the one that the model was trained at.");
  const ran = signature();
  const { outputs, execution } = await ask("infer", { method: "POST", body, signal });
  const stated = used.filter(([, { source }]) => source !== "default");
  return { execution, used: stated, views: [caution, tensorViews(outputs, ran, model.takes === "audio")] };
}

function provenance(inputs, sentFields, { execution, used }) {
  const { target, precision, compute_ms, partitions } = execution;
  const engines = new Set(partitions.map(({ backend, device }) => `${backend} (${device})`));
  const fields = Object.entries(sentFields).filter(
    ([name]) => name !== "target" && (name !== "signature" || model.signatures.length > 1),
  );
  const settings = Object.entries({ target, ...Object.fromEntries(fields), precision }).map((field) => field.join(" "));
  const said = inputs.map(({ name, said }) => (inputs.length > 1 ? `${name}: ${said}` : said));
  return html(
    "header",
    {},
    html("h2", {}, `${modelLabel(model)} on ${said.join("; ") || "no input"}`),
    note([...used.map(([name, setting]) => cited(name, setting)), ...settings].join(" · ")),
    engines.size > 0 &&
      note(
        `Ran on this server in ${number(compute_ms)} ms, as ${counted(partitions.length, "partition")} on ${[...engines].join(" and ")}.`,
      ),
    [...new Set(partitions.map((partition) => partition.note))].map((text) => text && warning(text)),
  );
}

function run() {
  retire();
  running.run(async (signal) => {
    const [inputs, sentFields] = [readInputs(), runFields()];
    const result = await (task() === RAW ? infer : predict)(inputs, signal);
    fill(byId("result"), html("article", {}, provenance(inputs, sentFields, result), result.views));
    byId("result").scrollIntoView({ block: "start" });
  });
}

onSubmit(byId("running"), run);
onSubmit(byId("settings"), () => {});
byId("inputs").addEventListener("input", retire);
for (const picker of ["labels", "vocabulary"]) byId(picker).addEventListener("change", retire);
byId("settings").addEventListener("forgotten", retire);
