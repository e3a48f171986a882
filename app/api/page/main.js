import { byId, counted, fill, html } from "./dom.js";
import { Picture } from "./graph.js";
import { showAdvice, showNode, showSummary } from "./panels.js";
import { offer, offerFiles, run } from "./running.js";
import { ask, everyModel, settings } from "./server.js";

const picture = new Picture(choose);
// A file's name is never stored, so it labels its model only until the page is closed.
const fileNames = new Map();
let models = [];
let report;
let latestReport = 0;
let tasks = 0;

const chosenModel = () => models.find(({ id }) => id === byId("model").value);

async function attempt(action) {
  byId("problem").hidden = true;
  document.body.ariaBusy = ++tasks > 0;
  try {
    await action();
  } catch (error) {
    fill(byId("problem"), error.message).hidden = false;
  } finally {
    document.body.ariaBusy = --tasks > 0;
  }
}

async function listModels(wanted) {
  models = await everyModel();
  const label = ({ id, names }) => names.join(", ") || fileNames.get(id) || id.slice(0, 12);
  models.sort((a, b) => label(a).localeCompare(label(b)));
  const options = models.map((model) => html("option", { value: model.id }, label(model)));
  fill(byId("model"), html("option", { value: "", hidden: "" }, models.length ? "Choose one" : "None yet"), options);
  byId("model").value = models.find(({ id, names }) => id === wanted || names.includes(wanted))?.id ?? "";
  await openModel();
}

async function upload(file) {
  const reply = await ask("models", { method: "POST", body: file });
  const added = reply.models ?? [reply];
  for (const { id, path } of added) fileNames.set(id, path ?? file.name);
  await listModels(added[0].id);
}

async function openModel() {
  const model = chosenModel();
  document.querySelector("main").hidden = true;
  byId("welcome").hidden = Boolean(model);
  if (!model) return;
  history.replaceState(null, "", `#${model.id}`);
  offer(model);
  await explain();
}

async function explain() {
  if (!chosenModel()) return;
  const mine = ++latestReport;
  const route = (name) => `models/${chosenModel().id}/${name}?${new URLSearchParams(settings())}`;
  const fetched = await ask(route("partitions"));
  if (mine !== latestReport) return;
  report = fetched;
  document.querySelector("main").hidden = false;
  const label = ({ index, name, nodes }) => `${name || `Subgraph ${index}`} (${counted(nodes.length, "node")})`;
  fill(byId("subgraph"), report.subgraphs.map((subgraph) => html("option", { value: subgraph.index }, label(subgraph))));
  byId("subgraph").hidden = report.subgraphs.length < 2;
  showSummary(report);
  fill(byId("advice"));
  openSubgraph(0);
  const advice = await ask(route("advice"));
  if (mine === latestReport) showAdvice(advice, choose);
}

function openSubgraph(index) {
  byId("subgraph").value = index;
  picture.show(report.subgraphs[index]);
  showNode();
}

function choose(index, subgraph = picture.subgraph.index) {
  if (subgraph !== picture.subgraph.index) openSubgraph(subgraph);
  const { nodes } = picture.subgraph;
  if (!nodes[index]) throw new Error(`There is no node ${index}: this subgraph has ${counted(nodes.length, "node")}.`);
  picture.reveal(nodes[index]);
  showNode(picture.subgraph, nodes[index]);
  byId("details").scrollIntoView({ block: "nearest" });
}

function on(target, type, action) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    attempt(() => action(event));
  });
}

const linkedModel = () => location.hash.slice(1);
on(byId("model"), "change", openModel);
on(byId("upload"), "change", ({ target }) => upload(target.files[0]).finally(() => (target.value = "")));
on(byId("settings"), "change", explain);
on(byId("settings"), "submit", () => {});
on(byId("access"), "change", () => listModels(linkedModel()));
on(byId("access"), "submit", () => {});
on(byId("subgraph"), "change", ({ target }) => openSubgraph(+target.value));
on(byId("find"), "submit", ({ target }) => choose(+target.elements.node.value));
on(byId("smaller"), "click", () => picture.magnify(1 / 1.4));
on(byId("larger"), "click", () => picture.magnify(1.4));
on(byId("refold"), "click", () => picture.show(picture.subgraph));
on(byId("signatures"), "change", () => offerFiles(chosenModel()));
on(byId("run"), "submit", () => run(chosenModel(), false));
on(byId("run-random"), "click", () => run(chosenModel(), true));
on(window, "hashchange", () => listModels(linkedModel()));

const isForPage = (event) => event.dataTransfer.types.includes("Files") && !event.target.closest?.("#files");
document.addEventListener("dragover", (event) => {
  if (document.body.classList.toggle("dropping", isForPage(event))) event.preventDefault();
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!isForPage(event)) return;
  event.preventDefault();
  const files = [...event.dataTransfer.files];
  attempt(async () => {
    for (const file of files) await upload(file);
  });
});

attempt(() => listModels(linkedModel()));
