// Rewriting the model so that a phone's GPU takes all of it.

import { Activity } from "./activity.js";
import { goToModel } from "./address.js";
import { findModel, nameAfter } from "./catalog.js";
import { button, byId, download, fill, folded, html, note, onSubmit, warning } from "./dom.js";
import { counted, modelLabel, number, sentence, typed } from "./format.js";
import { showLibrary } from "./library.js";
import { nodeLinks } from "./node-links.js";
import { ask, modelContent } from "./server.js";
import { comparison } from "./summary.js";

const LEADING_LEFTOVERS = 2;
const fixing = new Activity("fix-status", "Rewriting it, and checking each step…");
const downloading = new Activity("fixed-status");
const form = byId("fix");
let [model, target, shapeFields] = [null, null, new Map()];

function clear() {
  fixing.cancel();
  downloading.cancel();
  fill(byId("fixed"));
}

function offerShapes({ signatures }) {
  const dynamic = signatures.flatMap(({ inputs }) => inputs).filter(({ shape }) => shape.includes(-1));
  const field = ({ shape }) => html("input", { placeholder: shape.map((size) => (size < 0 ? "?" : size)).join(", ") });
  const inputs = [...new Map(dynamic.map((input) => [input.name, input])).values()];
  shapeFields = new Map(inputs.map((input) => [input.name, field(input)]));
  const labelled = (input) =>
    html("label", {}, `Fixed shape of ${input.name} ${typed(input)}`, shapeFields.get(input.name));
  fill(byId("shapes"), inputs.map(labelled));
}

/** A fix is for `litert-gpu` where that is the page's target, and otherwise for `ml-drift`. */
export function offerFix(offered, pageTarget) {
  const wanted = pageTarget === "litert-gpu" ? pageTarget : "ml-drift";
  if (offered.id !== model?.id || wanted !== target) clear();
  if (offered.id !== model?.id) offerShapes(offered);
  [model, target] = [offered, wanted];
  fill(form.querySelector("button"), `Fix for ${target}`);
}

function shapes() {
  const given = [...shapeFields].filter(([, field]) => field.value.trim());
  const parsed = given.map(([name, { value }]) => {
    const sizes = value.split(/[\s,x×[\]()]+/).filter(Boolean);
    if (!sizes.every((size) => /^\d+$/.test(size)))
      throw new Error(`The shape of ${name} is ${value}: give whole numbers, as in 1, 224, 224, 3.`);
    return [name, sizes.map(Number)];
  });
  return Object.fromEntries(parsed);
}

function verdict({ whole, right, rewrites, problem }) {
  if (!rewrites.length) return whole && right ? "There is nothing to fix." : "Nothing was changed.";
  if (!whole) return "The fixed model is still not whole.";
  if (right) return "The fixed model is whole.";
  return `The fixed model is whole, but ${problem ? "is not verified" : "gives wrong numbers on the accelerator"}.`;
}

function checks({ error, verified_on_accelerator: verified, verifications }) {
  const differs = verifications.some(({ verdict }) => verdict === "wrong" || verdict === "fails");
  const accelerator = verified ? "agrees with the CPU" : differs ? "does not agree with the CPU" : "was not verified";
  return note(
    `Its largest relative error against the original is ${number(error)}. It ${accelerator} on the accelerator.`,
  );
}

function downloadButton(label, id) {
  const save = async () => download(`${modelLabel(findModel(id))}.tflite`, await modelContent(id));
  return button(label, () => downloading.run(save));
}

/** Remedies name the command's flags, which are this form's fields. */
const inPageTerms = (remedy) =>
  remedy.replace("Pass --allow-io-changes", "Tick “May change inputs and outputs”").replace(", with --shape", " above");

function described(report) {
  const { before, after, rewrites, left, left_out, notes, model_id, tail_model_id } = report;
  const column = (title, summary) => ({
    title,
    summary,
    gpuNodes: summary.delegate_applies ? summary.delegated_nodes : 0,
  });
  const rewrite = ({ why, subgraph, nodes }) =>
    html("li", {}, sentence(why), nodeLinks(nodes.map((index) => ({ subgraph, index }))));
  const leftover = ({ op, reason, remedy }) =>
    html("li", {}, op && !reason.includes(op) && `${op}: `, sentence(reason), " ", remedy && inPageTerms(remedy));
  const leftOut = ({ name, reason }) => html("li", {}, `${name}: ${sentence(reason)}`);
  const list = (title, items) => items.length > 0 && folded(title, html("ul", {}, items));
  return [
    html("p", {}, html("b", { class: report.whole && report.right ? "good" : "bad" }, verdict(report))),
    report.problem && warning(report.problem),
    rewrites.length > 0 && [
      comparison([column("Before", before), column("After", after)]),
      checks(report),
      html(
        "p",
        { class: "row" },
        downloadButton("Download", model_id),
        tail_model_id && downloadButton("Download its tail", tail_model_id),
        button("Open", () => goToModel(model_id, { target: report.target })),
      ),
    ],
    notes.map((text) => warning(text)),
    list(counted(rewrites.length, "rewrite"), rewrites.map(rewrite)),
    left.length > 0 && html("ul", {}, left.slice(0, LEADING_LEFTOVERS).map(leftover)),
    list(`${left.length - LEADING_LEFTOVERS} more in the way`, left.slice(LEADING_LEFTOVERS).map(leftover)),
    list(`${counted(left_out.length, "rewrite")} left out`, left_out.map(leftOut)),
  ];
}

onSubmit(form, () => {
  clear();
  fixing.run(async (signal) => {
    const json = { target, shapes: shapes(), allow_io_changes: form.elements.allow_io_changes.checked };
    const label = modelLabel(model);
    const report = await ask(`models/${model.id}/fix`, { method: "POST", json, signal });
    if (report.rewrites.length) await nameAfter(report.model_id, `${label}-fixed`);
    if (report.tail_model_id) await nameAfter(report.tail_model_id, `${label}-tail`);
    showLibrary();
    signal.throwIfAborted();
    fill(byId("fixed"), described(report));
  });
});
