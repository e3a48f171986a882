// Running the model on LiteRT's real GPU accelerator, and saying where it first goes wrong.

import { Activity } from "./activity.js";
import { address } from "./address.js";
import { findModel } from "./catalog.js";
import { byId, fill, html, note, onSubmit, table, warning } from "./dom.js";
import { counted, modelLabel, number, yesOrNo } from "./format.js";
import { goToNode, nodeLink } from "./node-links.js";
import { ask } from "./server.js";
import { groupedWarnings } from "./summary.js";

const verifying = new Activity("verify-status", "Running it on the accelerator…");
const form = byId("verify");
let [model, wrongNode] = [null, null];

/** The node that the last verification of the open model found wrong, or null. */
export const firstWrongNode = () => wrongNode;

function clear() {
  verifying.cancel();
  wrongNode = null;
  fill(byId("verification"));
}

export function offerVerify(offered) {
  if (offered.id !== model?.id) clear();
  model = offered;
}

function headline({ verdict, compiles, whole, precision }) {
  if (verdict === "agrees")
    return `It agrees with the CPU, and ${whole ? "runs whole on" : "runs only in part on"} the accelerator.`;
  if (verdict === "wrong") return `The accelerator gives wrong numbers${precision === "fp16" ? " in fp16" : ""}.`;
  if (verdict === "fails") return compiles ? "It fails on the accelerator." : "It does not compile on the accelerator.";
  return "It is not verified: nothing shows it to be right or wrong.";
}

function described(verification) {
  const { agrees, first_wrong_node, problem, outputs, precision, samples, tried } = verification;
  const row = (output) =>
    output.problem
      ? [output.name, "", "", "not verified"]
      : [output.name, number(output.error), number(output.tolerance), yesOrNo(output.agrees)];
  return [
    html("p", {}, html("b", { class: agrees ? "good" : "bad" }, headline(verification))),
    first_wrong_node && html("p", {}, "The first wrong node is ", nodeLink(first_wrong_node)),
    first_wrong_node?.cause && html("p", {}, `The cause is ${first_wrong_node.cause}.`),
    groupedWarnings(verification.warnings),
    problem && warning(problem),
    outputs.length > 0 && table(["Output", "Error", "Tolerance", "Agrees"], outputs.map(row)),
    note(
      `${modelLabel(model)} at the precision ${precision}`,
      tried.length > 1 && precision === "fp16" && `, after float32, where its verdict was “${tried[0].verdict}”`,
      samples > 0 && `, on ${counted(samples, "random sample")}`,
      `. ${verification.note}`,
    ),
  ];
}

onSubmit(form, () => {
  clear();
  verifying.run(async (signal) => {
    const json = { precision: form.elements.precision.value || null };
    const verification = await ask(`models/${model.id}/verify`, { method: "POST", json, signal });
    fill(byId("verification"), described(verification));
    wrongNode = verification.first_wrong_node;
    if (wrongNode && findModel(address().model)?.id === model.id) goToNode(wrongNode);
  });
});
