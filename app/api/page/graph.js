// The drawing of one subgraph. It is one stop for Tab, and the arrow keys move through its nodes.

import { amend } from "./address.js";
import { byId, fill, html, onSubmit, svg } from "./dom.js";
import { drawnNodes, runs } from "./folding.js";
import { counted, typed } from "./format.js";
import { arrange } from "./layout.js";
import { placement, placementLabels, sidesOf } from "./placement.js";
import { Viewport } from "./viewport.js";

const MOST_PORTS = 24;
const BOX_HEIGHT = 36;
const ZOOM_STEP = 1.4;
const shortened = (text) => (text.length > 34 ? `…${text.slice(-33)}` : text);
const viewport = new Viewport(byId("canvas"), byId("graph"));
let drawing;

class Drawing {
  constructor(subgraph, target) {
    Object.assign(this, { subgraph, target, nodes: drawnNodes(subgraph) });
    this.partitionOf = new Map(subgraph.partitions.flatMap(({ nodes }, index) => nodes.map((node) => [node, index])));
  }

  /** Only the folds around the node `opened` are open. */
  draw(opened) {
    const { inputs, outputs, tensors } = this.subgraph;
    const port = (index, reads, writes) => ({ lines: [tensors[index].name, typed(tensors[index])], reads, writes });
    const body = (run) => ({
      run,
      lines: this.lines(run),
      reads: run.flatMap((node) => node.inputs),
      writes: run.flatMap((node) => node.outputs),
    });
    this.boxes = [
      ...inputs.slice(0, MOST_PORTS).map((index) => port(index, [], [index])),
      ...runs(this.nodes, this.partitionOf, opened).map(body),
      ...outputs.slice(0, MOST_PORTS).map((index) => port(index, [index], [])),
    ];
    for (const box of this.boxes) {
      box.lines = box.lines.map(shortened);
      Object.assign(box, {
        width: 20 + Math.max(8.6 * box.lines[0].length, 6 * box.lines[1].length),
        height: BOX_HEIGHT,
      });
    }
    const edges = arrange(this.boxes).map((d) => svg("path", { class: "edge", d }));
    for (const box of this.boxes) box.element = this.drawnBox(box);
    fill(
      byId("graph"),
      edges,
      this.boxes.map(({ element }) => element),
    );
    viewport.measure();
  }

  lines(run) {
    const [first] = run;
    if (run.length === 1)
      return [first.op, `#${first.index}  ${this.subgraph.tensors[first.outputs[0]]?.shape.join("×") ?? ""}`];
    const { gpu, cpu } = sidesOf(this.target);
    const delegated = run.filter((node) => placement(this.subgraph, node) === "delegated").length;
    const sides = this.subgraph.cpu_nodes ? `${delegated} ${gpu}, ${run.length - delegated} ${cpu} · ` : "";
    return [counted(run.length, "node"), `${sides}click to open`];
  }

  /** A fold that holds several kinds of node has a band for each, as wide as its share. */
  drawnBox({ x, y, width, height, run = [], lines }) {
    const kinds = Map.groupBy(run, (node) => placement(this.subgraph, node));
    const frame = { x: -width / 2, y: -height / 2, width, height };
    let start = frame.x;
    const bands = [...(kinds.size > 1 ? kinds : [])]
      .sort(([a], [b]) => a.localeCompare(b))
      .map(([kind, { length }]) => {
        const share = (width * (length / run.length + 0.1)) / (1 + 0.1 * kinds.size);
        return svg("rect", { ...frame, class: `band ${kind}`, x: (start += share) - share, width: share });
      });
    const kind = kinds.size > 1 ? "mixed" : ([...kinds.keys()][0] ?? "port");
    return svg(
      "g",
      {
        class: `box ${kind} ${run.length > 1 ? "fold" : ""}`,
        transform: `translate(${x} ${y})`,
        click: run.length > 0 && (() => amend({ node: run[0].index })),
      },
      bands,
      svg("rect", { ...frame, rx: run.length ? 5 : height / 2 }),
      svg("text", { y: -2 }, lines[0]),
      svg("text", { y: 11 }, lines[1]),
    );
  }

  /** A node that unpacks weights is not drawn, and its place is that of the first node to read them. */
  standIn(node) {
    if (!node || this.nodes.includes(node)) return node;
    return this.nodes.find(({ inputs }) => inputs.includes(node.outputs[0]) || inputs.includes(node.inputs[0]));
  }

  boxOf(node) {
    return this.boxes.find(({ run }) => run?.includes(node));
  }

  mark(name, nodes) {
    const marked = new Set(nodes);
    for (const { run = [], element } of this.boxes)
      element.classList.toggle(
        name,
        run.some((node) => marked.has(node)),
      );
  }

  choose(node) {
    this.chosen = this.standIn(node);
    if (this.boxOf(this.chosen)?.run.length > 1) this.draw(this.chosen);
    this.mark("chosen", [this.chosen]);
    if (this.chosen) viewport.bringIntoView(this.boxOf(this.chosen).element);
  }

  step(distance) {
    const next = this.nodes[Math.min(Math.max(this.nodes.indexOf(this.chosen) + distance, 0), this.nodes.length - 1)];
    if (next) amend({ node: next.index });
  }
}

function showLegend({ subgraph, target, nodes }, hasWrongNodes) {
  const kinds = new Set(subgraph.nodes.map((node) => placement(subgraph, node)));
  const keys = Object.entries(placementLabels(target)).filter(([kind]) => kinds.has(kind));
  const undrawn = subgraph.nodes.length - nodes.length;
  fill(
    byId("legend"),
    keys.map(([kind, label]) => html("span", { class: `key ${kind}` }, label)),
    hasWrongNodes && html("span", { class: "key wrong" }, "Wrong numbers on ml-drift"),
    undrawn > 0 && html("span", { class: "faint" }, `Not drawn: ${counted(undrawn, "DEQUANTIZE node")} for weights`),
  );
}

/** `chosen` is a node's index or undefined, and `wrong` holds those of the nodes that give wrong numbers. */
export function showGraph(subgraph, target, chosen, wrong) {
  const isNew = drawing?.subgraph !== subgraph;
  if (isNew) drawing = new Drawing(subgraph, target);
  showLegend(drawing, wrong.length > 0);
  if (isNew) {
    drawing.draw();
    viewport.fitReadably();
  }
  drawing.choose(subgraph.nodes[Number(chosen)]);
  drawing.mark(
    "wrong",
    wrong.map((index) => subgraph.nodes[index]),
  );
}

function reset() {
  drawing.draw();
  amend({ node: "" });
  viewport.fitReadably();
}

const TOOLS = {
  smaller: () => viewport.magnify(1 / ZOOM_STEP),
  larger: () => viewport.magnify(ZOOM_STEP),
  fit: () => viewport.fitWhole(),
  reset,
};
const STEPS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, Home: -Infinity, End: Infinity };
const KEYS = { "-": TOOLS.smaller, "+": TOOLS.larger, "=": TOOLS.larger, f: TOOLS.fit, Escape: reset };

for (const [id, action] of Object.entries(TOOLS)) byId(id).addEventListener("click", action);
onSubmit(byId("find"), () => amend({ node: byId("find").elements.node.value }));
byId("canvas").addEventListener("keydown", (event) => {
  const action = event.key in STEPS ? () => drawing.step(STEPS[event.key]) : KEYS[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
