// A split at a glance: the headline, each subgraph, the warnings, and the two mobile targets side by side.

import { go } from "./address.js";
import { byId, fill, folded, html, link, note, table, warning } from "./dom.js";
import { compact, counted, percent, whole, yesOrNo } from "./format.js";
import { goToNode, nodeLinks } from "./node-links.js";
import { allGpuNodes, gpuNodes, isWrongAnswer, placement, placementLabels, sidesOf, subgraphLabel } from "./placement.js";

const LEADING_WARNINGS = 3;
const MOST_WARNINGS = 200;
const MOST_STRIPES = 600;

function headline(report) {
  const { whole: isWhole, delegate_applies, cpu_nodes, crossings } = report.summary;
  const [{ onGpu, onCpu }, nodes] = [sidesOf(report.target), counted(allGpuNodes(report), "node")];
  if (isWhole) return `Whole: ${nodes} ${onGpu}, none ${onCpu}`;
  if (!delegate_applies)
    return `Not whole: the delegate is refused, which leaves ${counted(cpu_nodes, "node")} ${onCpu}`;
  if (failsToBuild(report))
    return `Not whole: the GPU claims ${nodes} and then fails to build, with ${whole(cpu_nodes)} ${onCpu}`;
  return `Not whole: ${nodes} ${onGpu}, ${whole(cpu_nodes)} ${onCpu}, ${counted(crossings, "crossing")}`;
}

const failsToBuild = ({ warnings }) => warnings.some(({ code }) => code === "fails_to_build");
const wrongNodes = ({ warnings }) => warnings.filter(isWrongAnswer).length;

export function showHeadline(report) {
  const { summary, target } = report;
  const copied =
    summary.crossings > 0 && ` · ${compact(summary.boundary_bytes)} bytes are copied in and out on each run`;
  const memory =
    summary.peak_gpu_bytes > 0 &&
    ` · the GPU needs about ${compact(summary.peak_gpu_bytes)} bytes, ${compact(summary.largest_buffer_bytes)} in one buffer`;
  fill(
    byId("headline"),
    html("h2", { class: summary.whole && !wrongNodes(report) ? "good" : "bad" }, headline(report)),
    wrongNodes(report) > 0 &&
      html("b", { class: "bad" }, `Known to give wrong numbers: ${counted(wrongNodes(report), "warning")}`),
    note(target, copied, memory),
  );
}

/** The subgraph's nodes from left to right in running order, a stripe for each run of one placement. */
export function showStripes(subgraph, target) {
  const stripes = [];
  for (const index of subgraph.partitions.flatMap(({ nodes }) => nodes)) {
    const kind = placement(subgraph, subgraph.nodes[index]);
    if (stripes.at(-1)?.kind === kind) stripes.at(-1).count++;
    else stripes.push({ kind, index, count: 1 });
  }
  const stripe = ({ kind, index, count }) =>
    html("span", {
      class: kind,
      style: { "flex-grow": count },
      title: `${counted(count, "node")} from #${index}. ${placementLabels(target)[kind]}`,
      click: () => goToNode({ subgraph: subgraph.index, index }),
    });
  fill(byId("stripes"), stripes.length <= MOST_STRIPES && stripes.map(stripe));
}

function subgraphTable({ subgraphs, target }) {
  const { gpu, cpu } = sidesOf(target);
  const row = (subgraph) => [
    link(subgraphLabel(subgraph), () => go({ subgraph: subgraph.index || "", node: "" })),
    subgraph.cpu_nodes || gpuNodes(subgraph) ? yesOrNo(!subgraph.cpu_nodes) : "not run",
    ...[gpuNodes(subgraph), subgraph.cpu_nodes, subgraph.crossings].map(whole),
  ];
  return html("div", { id: "subgraphs" }, table(["Subgraph", "Whole", gpu, cpu, "Crossings"], subgraphs.map(row)));
}

function timingTable({ signature, device, candidates }) {
  const row = (plan) => [plan.name, plan.ms?.toFixed(3), plan.chosen ? "chosen" : plan.problem];
  return table([`Plans for ${signature} on ${device}`, "ms", ""], candidates.map(row));
}

/** One entry for the warnings that say the same of different nodes. */
export function groupedWarnings(warnings) {
  const groups = Map.groupBy(warnings, ({ code, kind, message }) => `${code} ${kind ?? message}`);
  return [...groups.values()].slice(0, MOST_WARNINGS).map((alike) => {
    const nodes = alike.filter(({ node }) => node !== null).map(({ subgraph, node }) => ({ subgraph, index: node }));
    const more = alike.length > 1 && ` The same holds for ${whole(alike.length - 1)} more.`;
    return html("div", {}, warning(alike[0].message, more), nodes.length > 0 && nodeLinks(nodes));
  });
}

export function showOverview(report) {
  const warnings = groupedWarnings(report.warnings);
  const rest = warnings.splice(LEADING_WARNINGS);
  fill(
    byId("overview"),
    warnings,
    rest.length > 0 && folded(counted(rest.length, "more warning"), rest),
    report.notes.map((text) => note(text)),
    report.subgraphs.length > 1 && subgraphTable(report),
    report.timings?.map(timingTable),
  );
}

/** A table with a column for each `{title, summary, gpuNodes}`, and any further rows. */
export function comparison(columns, ...moreRows) {
  const row = (title, cell) => [title, ...columns.map(cell)];
  const verdict = ({ summary }) => html("b", { class: summary.whole ? "good" : "bad" }, yesOrNo(summary.whole));
  return table(
    row("", ({ title }) => title),
    [
      row("Whole", verdict),
      row("Nodes on the GPU", ({ gpuNodes }) => whole(gpuNodes)),
      row("Nodes on the CPU", ({ summary }) => whole(summary.cpu_nodes)),
      row("Crossings", ({ summary }) => whole(summary.crossings)),
      row(columns[0].summary.macs ? "Multiply-accumulates on the GPU" : "Work on the GPU", ({ summary }) =>
        percent(summary.work_percent),
      ),
      ...moreRows,
    ],
  );
}

export function showTargets(reports, current) {
  const title = ({ target }) => link(target, () => go({ target }), { "aria-pressed": `${target === current}` });
  const columns = reports.map((report) => ({
    title: title(report),
    summary: report.summary,
    gpuNodes: allGpuNodes(report),
  }));
  fill(byId("targets"), comparison(columns, ["Warnings", ...reports.map(({ warnings }) => whole(warnings.length))]));
}
