// Places boxes and routes the edges between them. A box has `reads` and `writes`, which are tensors, and a size.

import { layout } from "./dagre.js";

// The layout's time grows with the rows that edges pass. Edges beyond this many are drawn straight.
const MOST_ROUTED_ROWS = 4000;
const MOST_EDGES = 3000;

/** Sets each box's `x` and `y`, and returns each edge as an SVG path. */
export function arrange(boxes) {
  boxes.forEach((box, index) => (box.v = `${index}`));
  const edges = edgesBetween(boxes);
  layout(
    boxes,
    edges.filter((edge) => edge.isRouted),
    { nodesep: 18, ranksep: 22 },
    {},
  );
  return edges.map((edge) => path(edge.points ?? [boxes[edge.v], boxes[edge.w]]));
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

function path([first, ...rest]) {
  const curves = rest.map(({ x, y }, index) => {
    const next = rest[index + 1];
    return next ? `Q${x} ${y} ${(x + next.x) / 2} ${(y + next.y) / 2}` : `L${x} ${y}`;
  });
  return `M${first.x} ${first.y}${curves.join("")}`;
}
