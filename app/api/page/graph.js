import { layout } from "./dagre.js";
import { byId, counted, fill, svg, typed } from "./dom.js";
import { drawnNodes, runs } from "./folding.js";

const MARGIN = 20;
const MOST_PORTS = 24;
// The layout's time grows with the rows that edges pass. Edges beyond this many are drawn straight.
const MOST_ROUTED_ROWS = 4000;
const MOST_EDGES = 3000;

export const placement = (node) => (node.delegated ? "delegated" : node.supported ? "passed-over" : "refused");
const shortened = (text) => (text.length > 30 ? `…${text.slice(-29)}` : text);

export class Picture {
  zoom = 1;

  constructor(onChoose) {
    this.onChoose = onChoose;
  }

  show(subgraph) {
    this.subgraph = subgraph;
    this.nodes = drawnNodes(subgraph);
    this.partitionOf = new Map(subgraph.partitions.flatMap(({ nodes }, index) => nodes.map((node) => [node, index])));
    const delegated = subgraph.partitions.filter((partition) => partition.delegated);
    this.shades = new Map(delegated.map((partition, position) => [partition, position % 4]));
    const undrawn = subgraph.nodes.length - this.nodes.length;
    fill(byId("undrawn"), undrawn > 0 && `Not drawn: ${counted(undrawn, "DEQUANTIZE node")} for constant weights.`);
    this.draw();
    byId("canvas").scrollTo((this.size.width * this.zoom - byId("canvas").clientWidth) / 2, 0);
  }

  draw(opened) {
    const port = (index) => ({ tensor: this.subgraph.tensors[index] });
    const inputs = this.subgraph.inputs.slice(0, MOST_PORTS).map((i) => ({ ...port(i), reads: [], writes: [i] }));
    const outputs = this.subgraph.outputs.slice(0, MOST_PORTS).map((i) => ({ ...port(i), reads: [i], writes: [] }));
    const bodies = runs(this.nodes, this.partitionOf, opened).map((run) => ({
      run,
      reads: run.flatMap((node) => node.inputs),
      writes: run.flatMap((node) => node.outputs),
    }));
    this.boxes = [...inputs, ...bodies, ...outputs].map((box, index) => {
      const lines = this.lines(box).map(shortened);
      const width = 20 + Math.max(8.6 * lines[0].length, 6 * lines[1].length);
      return { ...box, lines, v: `${index}`, width, height: 36 };
    });
    const edges = edgesBetween(this.boxes);
    const state = {};
    layout(this.boxes, edges.filter((edge) => edge.isRouted), { nodesep: 18, ranksep: 22 }, state);
    this.size = { width: (state.width || 0) + 2 * MARGIN, height: (state.height || 0) + 2 * MARGIN };
    byId("graph").setAttribute("viewBox", `${-MARGIN} ${-MARGIN} ${this.size.width} ${this.size.height}`);
    fill(byId("graph"), edges.map((edge) => drawnEdge(edge, this.boxes)), this.boxes.map((box) => this.drawnBox(box)));
    byId("refold").hidden = !opened;
    this.magnify(1);
  }

  lines({ tensor, run }) {
    if (tensor) return [tensor.name, typed(tensor)];
    const [first] = run;
    if (run.length > 1) {
      return [counted(run.length, "node"), `${run.filter((node) => node.delegated).length} delegated · click to open`];
    }
    const output = this.subgraph.tensors[first.outputs[0]];
    return [first.op, `#${first.index}  ${output ? output.shape.join("×") : ""}`];
  }

  drawnBox(box) {
    const { x, y, width, height, run, lines } = box;
    const attributes = { transform: `translate(${x} ${y})`, ...(run ? this.behaviour(run) : { class: "box port" }) };
    const frame = svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: run ? 6 : 18 });
    box.element = svg("g", attributes, frame, svg("text", { y: -2 }, lines[0]), svg("text", { y: 11 }, lines[1]));
    return box.element;
  }

  behaviour(run) {
    const [first] = run;
    const kind = run.every((node) => node.delegated === first.delegated) ? placement(first) : "mixed";
    const shade = this.shades.get(this.subgraph.partitions[this.partitionOf.get(first.index)]) ?? 0;
    const click = () => this.onChoose(first.index);
    return {
      class: `box ${kind} shade-${shade} ${run.length > 1 ? "fold" : ""}`,
      "data-node": first.index,
      role: "button",
      tabindex: 0,
      click,
      keydown: (event) => event.key === "Enter" && click(),
    };
  }

  reveal(node) {
    const around = () => this.boxes.find((box) => box.run?.includes(node));
    if (around()?.run.length > 1) this.draw(node);
    byId("graph").querySelector(".chosen")?.classList.remove("chosen");
    const element = around()?.element;
    if (!element) return;
    element.classList.add("chosen");
    const [box, view] = [element, byId("canvas")].map((part) => part.getBoundingClientRect());
    if (box.top < view.top || box.bottom > view.bottom || box.left < view.left || box.right > view.right) {
      element.scrollIntoView({ block: "center", inline: "center" });
    }
  }

  magnify(factor) {
    const canvas = byId("canvas");
    const before = this.zoom;
    this.zoom = Math.min(Math.max(before * factor, 0.05), 3);
    const centred = (offset, length) => ((offset + length / 2) * this.zoom) / before - length / 2;
    const place = [centred(canvas.scrollLeft, canvas.clientWidth), centred(canvas.scrollTop, canvas.clientHeight)];
    for (const side of ["width", "height"]) byId("graph").setAttribute(side, this.size[side] * this.zoom);
    canvas.scrollTo(...place);
  }
}

function edgesBetween(boxes) {
  const writers = new Map(boxes.flatMap((box, index) => box.writes.map((tensor) => [tensor, index])));
  writers.delete(-1);
  const pairs = boxes.flatMap((box, to) =>
    [...new Set(box.reads.map((tensor) => writers.get(tensor)))].filter((from) => from < to).map((from) => [from, to]),
  );
  const rows = boxes.map(() => 0);
  for (const [from, to] of pairs) rows[to] = Math.max(rows[to], rows[from] + 1);
  const span = ([from, to]) => (rows[from] ? rows[to] - rows[from] : 1);
  let passed = 0;
  return pairs
    .sort((a, b) => span(a) - span(b))
    .slice(0, MOST_EDGES)
    .map((pair) => ({
      v: `${pair[0]}`,
      w: `${pair[1]}`,
      isRouted: (passed += span(pair)) <= MOST_ROUTED_ROWS,
      ...{ minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 10, labelpos: "r" },
    }));
}

function drawnEdge(edge, boxes) {
  const [first, ...rest] = edge.points ?? [boxes[edge.v], boxes[edge.w]];
  const curves = rest.map(({ x, y }, index) => {
    const next = rest[index + 1];
    return next ? `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}` : `L${x} ${y}`;
  });
  return svg("path", { class: "edge", d: `M${first.x} ${first.y}${curves.join("")}` });
}
