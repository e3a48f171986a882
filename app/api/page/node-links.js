// Links from anywhere on the page to a node's place in the graph.

import { amend } from "./address.js";
import { byId, html, link } from "./dom.js";
import { whole } from "./format.js";

const FIRST_LISTED = 6;
const MORE_LISTED = 100;

export function goToNode({ subgraph, index }) {
  amend({ subgraph: subgraph || "", node: index });
  byId("picture").scrollIntoView({ block: "nearest" });
}

export function nodeLink(node) {
  const place = `${node.subgraph ? `${node.subgraph}:` : "#"}${node.index}`;
  return link(node.op ? `${place} ${node.op}` : place, () => goToNode(node), { class: "link node" });
}

function listed(nodes, most) {
  const rest = nodes.slice(most);
  function more({ target }) {
    const links = listed(rest, MORE_LISTED);
    target.replaceWith(...links);
    links[0].focus();
    goToNode(rest[0]);
  }
  return [
    ...nodes.slice(0, most).map(nodeLink),
    ...(rest.length ? [link(`and ${whole(rest.length)} more`, more)] : []),
  ];
}

export const nodeLinks = (nodes) => html("p", { class: "links" }, listed(nodes, FIRST_LISTED));
