// Choosing, uploading, naming and deleting models.

import { Activity } from "./activity.js";
import { address, amend, goToModel } from "./address.js";
import { addName, findModel, knownModels, listModels, nameAfter, removeModel, removeName } from "./catalog.js";
import { byId, download, fill, html, link, note, onSubmit, option } from "./dom.js";
import { compact, modelLabel, stem } from "./format.js";
import { ask, modelContent } from "./server.js";

const uploading = new Activity("upload-status", "Uploading…");
const managing = new Activity("manage-status");
const openModel = () => findModel(address().model);
let uploads = Promise.resolve();

export function showLibrary() {
  const label = (model) => model.names.join(", ") || modelLabel(model);
  const models = knownModels().toSorted(
    (a, b) => !a.names.length - !b.names.length || label(a).localeCompare(label(b)),
  );
  const prompt = html("option", { value: "", hidden: "" }, models.length ? "Choose one" : "None yet");
  fill(
    byId("model"),
    prompt,
    models.map((model) => option(model.id, label(model))),
  );
  const model = openModel();
  byId("model").value = model?.id ?? "";
  byId("manage").disabled = !model;
  document.title = model ? `${modelLabel(model)} · litesplit` : "litesplit";
  if (model) showNames(model);
  else byId("manager").close();
}

function showNames({ id, names, size_bytes }) {
  const remove = (name) =>
    confirm(`Remove the name ${name}? Requests that use it will fail.`) && change(() => removeName(name));
  const entry = (name) =>
    html(
      "li",
      {},
      name,
      " ",
      link("Remove", () => remove(name), { "aria-label": `Remove ${name}` }),
    );
  fill(byId("identity"), `${compact(size_bytes)} bytes, with the id ${id}`);
  fill(byId("names"), names.length ? html("ul", {}, names.map(entry)) : note("It has no name yet."));
}

const change = (action) =>
  managing.run(async () => {
    await action();
    await listModels();
    showLibrary();
  });

async function uploadOne(file, added) {
  // A dropped folder looks like a file until it is read.
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => Promise.reject(new Error("It cannot be read, or is a folder.")));
  const reply = await ask("models", { method: "POST", body: file });
  for (const { id, path } of reply.models ?? [reply]) {
    added.push(id);
    await nameAfter(id, path ? `${stem(file.name)}.${stem(path)}` : stem(file.name));
  }
}

async function uploadAll(files) {
  const [added, failures] = [[], []];
  for (const file of files)
    await uploadOne(file, added).catch((error) => failures.push(`${file.name}: ${error.message}`));
  if (added.length) goToModel(added[0]);
  if (failures.length) throw new Error(failures.join("\n"));
}

/** Files that arrive during an upload wait for it. */
function upload(files) {
  uploads = uploads.then(() => uploading.run(() => uploadAll(files)));
}

byId("model").addEventListener("change", ({ target }) => goToModel(target.value));
byId("upload").addEventListener("change", ({ target }) => {
  upload([...target.files]);
  target.value = "";
});
byId("manage").addEventListener("click", () => {
  managing.cancel();
  // The address may hold a name that is about to be removed.
  amend({ model: openModel().id });
  byId("manager").showModal();
});
onSubmit(byId("naming"), () =>
  change(async () => {
    const name = byId("new-name").value.trim();
    if (!/^[A-Za-z0-9][\w.-]*$/.test(name)) {
      throw new Error(
        `${name} cannot be a name: start with a letter or a digit, and go on with those, dots, dashes and underscores.`,
      );
    }
    if (findModel(name)) throw new Error(`The name ${name} is in use: choose another.`);
    await addName(openModel().id, name);
    byId("naming").reset();
  }),
);
byId("download").addEventListener("click", () => {
  const model = openModel();
  managing.run(async () => download(`${modelLabel(model)}.tflite`, await modelContent(model.id)));
});
byId("delete").addEventListener("click", () => {
  const model = openModel();
  const hasSeveral = model.names.length > 1;
  const names = hasSeveral ? ` All its names go too, with their histories: ${model.names.join(", ")}.` : "";
  if (!confirm(`Delete ${modelLabel(model)} from the server, with its settings?${names}`)) return;
  change(async () => {
    await removeModel(model.id, hasSeveral);
    goToModel("");
  });
});

/** Takes files that are dropped anywhere on the page. `takeInputs` gets them first, and says whether they were its own. */
export function watchDrops(takeInputs) {
  const isForPage = (event) => event.dataTransfer.types.includes("Files") && event.target.type !== "file";
  document.addEventListener("dragover", (event) => {
    if (document.body.classList.toggle("dropping", isForPage(event))) event.preventDefault();
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
  document.addEventListener("drop", (event) => {
    document.body.classList.remove("dropping");
    if (!isForPage(event)) return;
    event.preventDefault();
    const files = [...event.dataTransfer.files];
    if (!takeInputs(files)) upload(files);
  });
}
