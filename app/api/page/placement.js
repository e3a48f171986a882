// Where each node really runs. A report's `delegated` alone does not say: the phone may refuse the delegate.

export const MOBILE_TARGETS = ["ml-drift", "litert-gpu"];
/** Whether a warning says that its node gives wrong numbers. */
export const isWrongAnswer = ({ code }) => code === "wrong_on_accelerator" || code === "overflows_in_fp16";

/** The names of the two sides. This server's targets split between torch and LiteRT, on whatever device it has. */
export const sidesOf = (target) =>
  [...MOBILE_TARGETS, "gpu-classic"].includes(target)
    ? { gpu: "GPU", cpu: "CPU", onGpu: "on the GPU", onCpu: "on the CPU" }
    : { gpu: "torch", cpu: "LiteRT", onGpu: "on torch", onCpu: "on LiteRT" };

export function placement(subgraph, node) {
  if (node.delegated && subgraph.delegate_applies) return "delegated";
  if (!subgraph.cpu_nodes) return "idle";
  if (node.delegated) return "blocked";
  return node.supported ? "passed-over" : "refused";
}

export const isOnCpu = (subgraph, node) => !["delegated", "idle"].includes(placement(subgraph, node));
export const gpuNodes = (subgraph) => subgraph.nodes.filter((node) => placement(subgraph, node) === "delegated").length;
export const allGpuNodes = (report) => report.subgraphs.reduce((sum, subgraph) => sum + gpuNodes(subgraph), 0);
export const subgraphLabel = ({ index, name }) => (name ? `${index}: ${name}` : `Subgraph ${index}`);

export function placementLabels(target) {
  const { gpu, cpu } = sidesOf(target);
  return {
    delegated: gpu,
    refused: `${cpu}: not supported`,
    "passed-over": `${cpu}: supported, but left out`,
    blocked: `${cpu}: the delegate is refused`,
    idle: "Not run by itself",
  };
}
