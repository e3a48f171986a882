// The chosen node's reason, operands and cost.

import { amend } from "./address.js";
import { button, byId, fill, html, note, table } from "./dom.js";
import { compact, counted, sentence, typed } from "./format.js";
import { placement, placementLabels } from "./placement.js";

const MOST_OPERANDS = 48;
const LONGEST_NAME = 120;

function description(report, subgraph, node) {
  const operands = (role, indices) =>
    indices.slice(0, MOST_OPERANDS).flatMap((index) => {
      const tensor = subgraph.tensors[index];
      if (!tensor) return [];
      return [[tensor.constant ? "constant" : role, typed(tensor), `#${index} ${tensor.name.slice(0, LONGEST_NAME)}`]];
    });
  const kind = placement(subgraph, node);
  const partition = subgraph.partitions.findIndex(({ nodes }) => nodes.includes(node.index));
  const warnings = report.warnings.filter((each) => each.subgraph === subgraph.index && each.node === node.index);
  return [
    html(
      "h2",
      {},
      `Node ${node.index}: ${node.op} `,
      html("span", { class: `key ${kind}` }, placementLabels(report.target)[kind]),
    ),
    node.reason && html("p", {}, sentence(node.reason)),
    warnings.map(({ message }) => html("p", { class: "warning" }, message)),
    note(
      `Version ${node.version} · partition ${partition} · ${compact(node.macs)} multiply-accumulates · ${compact(node.bytes)} bytes`,
    ),
    table(["", "Type", "Tensor"], [...operands("input", node.inputs), ...operands("output", node.outputs)]),
  ];
}

/** `index` is the address's, so it may be missing or name no node. */
export function showNode(report, subgraph, index) {
  if (index === undefined) return fill(byId("details"));
  const node = subgraph.nodes[Number(index)];
  const missing = `There is no node ${index}: this subgraph has ${counted(subgraph.nodes.length, "node")}.`;
  fill(
    byId("details"),
    button("×", () => amend({ node: "" }), { class: "close", "aria-label": "Close the node's details" }),
    node ? description(report, subgraph, node) : html("p", { class: "problem" }, missing),
  );
}
