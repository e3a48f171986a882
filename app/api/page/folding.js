// Which nodes share a box. A box is a run of nodes in running order, so folding never makes a cycle.

const MOST_UNFOLDED = 400;
const MOST_OPENED = 150;
const MOST_PIECES = 40;

// Half of a float16 model's nodes only unpack its weights, and would bury the rest.
const unpacksWeights = (subgraph, node) => node.op === "DEQUANTIZE" && subgraph.tensors[node.inputs[0]]?.constant;

export const drawnNodes = (subgraph) =>
  subgraph.partitions
    .flatMap((partition) => partition.nodes.map((index) => subgraph.nodes[index]))
    .filter((node) => !unpacksWeights(subgraph, node));

function pieces(run, partitionOf) {
  const byPartition = Map.groupBy(run, (node) => partitionOf.get(node.index));
  if (byPartition.size > 1 && byPartition.size <= MOST_PIECES) return [...byPartition.values()];
  const length = Math.max(Math.ceil(run.length / MOST_PIECES), MOST_OPENED / 3);
  return [...Map.groupBy(run, (_, position) => Math.floor(position / length)).values()];
}

// Only the folds around `opened` are open, which keeps the picture small however large the graph.
export function runs(nodes, partitionOf, opened, most = MOST_UNFOLDED) {
  if (nodes.length <= most) return nodes.map((node) => [node]);
  return pieces(nodes, partitionOf).flatMap((piece) =>
    piece.includes(opened) ? runs(piece, partitionOf, opened, MOST_OPENED) : [piece],
  );
}
