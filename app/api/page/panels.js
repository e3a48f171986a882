import { byId, compact, counted, fill, html, percent, table, typed } from "./dom.js";
import { placement } from "./graph.js";

const MOST_LISTED = 12;
const LEADING_ADVICE = 3;
const VERDICTS = { delegated: "Delegated", "passed-over": "Supported, but left out", refused: "Not supported" };

function share(kind, weight) {
  const part = html("span", { class: kind });
  part.style.flexGrow = weight;
  return part;
}

export function showSummary({ summary, warnings, timings = [] }) {
  const candidates = timings.flatMap((timing) => timing.candidates);
  fill(
    byId("summary"),
    html("h2", { class: "headline" }, `${percent(summary.work_percent)} of the work is delegated`),
    html("div", { class: "bar" }, share("delegated", summary.work_percent), share("refused", 100 - summary.work_percent)),
    html(
      "p",
      {},
      `${summary.delegated_nodes.toLocaleString("en")} of ${counted(summary.nodes, "node")}, in `,
      `${counted(summary.delegated_partitions, "partition")}. ${compact(summary.macs)} multiply-accumulates in all, `,
      `and ${compact(summary.boundary_bytes)} bytes cross a boundary.`,
    ),
    warnings.slice(0, MOST_LISTED).map((warning) => html("p", { class: "warning" }, warning.message)),
    candidates.length > 0 &&
      table(
        ["Plan", "ms", ""],
        candidates.map((plan) => [plan.name, plan.ms?.toFixed(3) ?? "", plan.chosen ? "chosen" : (plan.problem ?? "")]),
      ),
  );
}

export function showNode(subgraph, node) {
  if (!node) return fill(byId("details"), html("p", { class: "faint" }, "Click a node for its reason, shapes and cost."));
  const operands = (role, indices) =>
    indices.slice(0, 4 * MOST_LISTED).flatMap((index) => {
      const tensor = subgraph.tensors[index];
      const name = tensor && html("span", { class: "name" }, `#${index} ${tensor.name.slice(0, 120)}`);
      return tensor ? [[tensor.constant ? "constant" : role, typed(tensor), name]] : [];
    });
  const partition = subgraph.partitions.findIndex(({ nodes }) => nodes.includes(node.index));
  fill(
    byId("details"),
    html("h2", {}, `Node ${node.index}: ${node.op} `, html("span", { class: `key ${placement(node)}` }, VERDICTS[placement(node)])),
    node.reason && html("p", {}, node.reason),
    html(
      "p",
      { class: "faint" },
      `Version ${node.version} · partition ${partition} · ${compact(node.macs)} multiply-accumulates · ${compact(node.bytes)} bytes`,
    ),
    table(["", "Type", "Tensor"], [...operands("input", node.inputs), ...operands("output", node.outputs)]),
  );
}

export function showAdvice({ advice, limits }, onChoose) {
  const link = ({ subgraph, index }) => html("button", { class: "link", click: () => onChoose(index, subgraph) }, `#${index}`);
  const entry = ({ message, remedy, reason, nodes }) =>
    html(
      "li",
      {},
      html("p", {}, html("b", {}, message), " ", remedy ?? `${reason}.`),
      nodes.slice(0, MOST_LISTED).map(link),
      nodes.length > MOST_LISTED && `and ${nodes.length - MOST_LISTED} more`,
    );
  const rows = limits.map((limit) => [limit.max_delegated_partitions, percent(limit.work_percent), limit.delegated_nodes]);
  const [leading, rest] = [advice.slice(0, LEADING_ADVICE).map(entry), advice.slice(LEADING_ADVICE).map(entry)];
  const folded = (title, content) => html("details", {}, html("summary", {}, title), content);
  fill(
    byId("advice"),
    html("h2", {}, "Advice"),
    advice.length ? html("ol", {}, leading) : html("p", {}, "There is nothing to change for this target."),
    rest.length > 0 && folded(counted(rest.length, "more cause"), html("ol", { start: LEADING_ADVICE + 1 }, rest)),
    rows.length > 1 && folded("What each partition limit would delegate", table(["Limit", "Work", "Nodes"], rows)),
  );
}
