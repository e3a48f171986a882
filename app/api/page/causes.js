// Every node that runs on the CPU, once, under its cause and with what to change.

import { byId, fill, folded, html, note, table } from "./dom.js";
import { counted, percent, sentence, whole } from "./format.js";
import { nodeLinks } from "./node-links.js";
import { isOnCpu, placement, sidesOf } from "./placement.js";

const LEADING_CAUSES = 6;
const WEIGHTS = "They only unpack float16 weights";
const SHARED_REASONS = {
  blocked: "The delegate would claim them, but is refused",
  "passed-over": "They are supported, but in a partition that was left out",
};
const place = ({ subgraph, index }) => `${subgraph}:${index}`;

function reasonOf(subgraph, node) {
  const source = subgraph.tensors[node.inputs[0]];
  if (node.op === "DEQUANTIZE" && source?.constant && source.dtype === "float16" && !node.supported) return WEIGHTS;
  return SHARED_REASONS[placement(subgraph, node)] ?? node.reason;
}

function cpuNodes({ subgraphs }) {
  return subgraphs.flatMap((subgraph) =>
    subgraph.nodes
      .filter((node) => isOnCpu(subgraph, node))
      .map((node) => ({ subgraph: subgraph.index, index: node.index, op: node.op, reason: reasonOf(subgraph, node) })),
  );
}

/** The advice in its order, and then the nodes that it does not name, by their reason. */
function causesOf(report, advice) {
  const onCpu = new Map(cpuNodes(report).map((node) => [place(node), node]));
  const left = new Map(onCpu);
  // What keeps the delegate out names a node too, which may have a cause of its own further down.
  const blockers = new Set(report.warnings.map(({ message }) => message));
  const advised = advice.map((item) => ({
    ...item,
    message: item.message.replace(item.reason, "").trim(),
    nodes: blockers.has(item.reason)
      ? []
      : item.nodes
          .map(place)
          .filter((at) => left.delete(at))
          .map((at) => onCpu.get(at)),
  }));
  const others = [...Map.groupBy(left.values(), ({ reason }) => reason)].map(([reason, nodes]) => ({ reason, nodes }));
  return [...advised, ...others];
}

/** `reason` is that of the first node. */
function entry({ reason, nodes, message, remedy, fixable }) {
  const isExample = nodes.some((node) => node.reason !== nodes[0].reason);
  return html(
    "li",
    {},
    html(
      "p",
      {},
      nodes.length > 0 && html("span", { class: "count" }, counted(nodes.length, "node")),
      isExample && "For example: ",
      html("b", {}, sentence(reason)),
      fixable && html("span", { class: "fixable" }, "Fix mends this"),
    ),
    remedy && html("p", {}, remedy),
    message && note(message),
    nodes.length > 0 && nodeLinks(nodes),
  );
}

export function showCauses(report, { advice, limits }) {
  const entries = causesOf(report, advice).map(entry);
  const rest = entries.splice(LEADING_CAUSES);
  const row = (limit) => [limit.max_delegated_partitions, whole(limit.cpu_nodes), percent(limit.work_percent)];
  const { onGpu, onCpu } = sidesOf(report.target);
  fill(
    byId("causes"),
    html("h2", {}, entries.length ? `Nodes ${onCpu}, by cause` : `No node is ${onCpu}`),
    html("ol", {}, entries),
    rest.length > 0 && folded(counted(rest.length, "more cause"), html("ol", {}, rest)),
    limits.length > 1 &&
      // An app cannot change this target's limit.
      report.target !== "ml-drift" &&
      folded(
        "What each partition limit would give",
        table(["Limit", `Nodes ${onCpu}`, `Work ${onGpu}`], limits.map(row)),
      ),
  );
}
