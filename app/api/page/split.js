// The view that explains a model's split.

import { Loader } from "./activity.js";
import { address, go, plan } from "./address.js";
import { showCauses } from "./causes.js";
import { byId, fill, option } from "./dom.js";
import { offerFix } from "./fix.js";
import { counted } from "./format.js";
import { showGraph } from "./graph.js";
import { showNode } from "./node-details.js";
import { isWrongAnswer, MOBILE_TARGETS, subgraphLabel } from "./placement.js";
import { ask } from "./server.js";
import { showHeadline, showOverview, showStripes, showTargets } from "./summary.js";
import { firstWrongNode, offerVerify } from "./verify.js";

const reporting = new Loader("report-status", "Splitting…");
const comparing = new Loader("targets-status", "Splitting…");
const advising = new Loader("causes-status", "Looking for the causes…");
let report = null;

const explain = (id, route, settings, signal) =>
  ask(`models/${id}/${route}?${new URLSearchParams(settings)}`, { signal });

export function showSplit(model) {
  offerVerify(model);
  offerFix(model, address().target);
  reporting.ensure([model.id, plan()], (signal) => loadReport(model.id, signal));
  if (report) showReport();
}

async function loadReport(id, signal) {
  report = null;
  for (const loader of [comparing, advising]) loader.cancel();
  for (const part of ["headline", "stripes", "targets", "causes"]) fill(byId(part));
  byId("report").hidden = true;
  report = await explain(id, "partitions", plan(), signal);
  byId("report").hidden = false;
  const label = (subgraph) => `${subgraphLabel(subgraph)} (${counted(subgraph.nodes.length, "node")})`;
  fill(
    byId("subgraph"),
    report.subgraphs.map((subgraph) => option(subgraph.index, label(subgraph))),
  );
  byId("subgraph").hidden = report.subgraphs.length < 2;
  showHeadline(report);
  showOverview(report);
  // A hidden drawing has no size to fit, so it waits until this view is shown again.
  if (!byId("split").hidden) showReport();
}

function showReport() {
  const { subgraph: index = 0, node } = address();
  const [{ model_id: id, target }, settings] = [report, plan()];
  comparing.ensure([], async (signal) => {
    const reportFor = (other) =>
      other === target ? report : explain(id, "partitions", { ...settings, target: other }, signal);
    showTargets(await Promise.all(MOBILE_TARGETS.map(reportFor)), target);
  });
  advising.ensure([], async (signal) => showCauses(report, await explain(id, "advice", settings, signal)));
  const subgraph = report.subgraphs[Number(index)] ?? report.subgraphs[0];
  byId("subgraph").value = subgraph.index;
  showStripes(subgraph, target);
  showNode(report, subgraph, node);
  showGraph(subgraph, target, node, wrongNodes(subgraph));
}

/** The indices of the nodes that are known, or were seen, to give wrong numbers. */
function wrongNodes({ index }) {
  const known = report.warnings.filter((each) => isWrongAnswer(each) && each.subgraph === index);
  const seen = firstWrongNode();
  return [...known.map(({ node }) => node), ...(seen?.subgraph === index ? [seen.index] : [])];
}

byId("subgraph").addEventListener("change", ({ target }) => go({ subgraph: Number(target.value) || "", node: "" }));
