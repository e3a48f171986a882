// Shows what the address asks for. Every control changes the address, and this is the only way from there to the views.

import { watchAccess } from "./access.js";
import { Loader } from "./activity.js";
import { address, go, mirror, onAddress } from "./address.js";
import { findModel, listModels } from "./catalog.js";
import { byId, onSubmit } from "./dom.js";
import { showLibrary, watchDrops } from "./library.js";
import { showRun, takeInputs } from "./run.js";
import { showSplit } from "./split.js";

const listing = new Loader("model-status");
const VIEWS = { split: showSplit, run: showRun };
const tabs = document.querySelectorAll("[data-view]");

function showViews() {
  const [model, view] = [findModel(address().model), address().view === "run" ? "run" : "split"];
  showLibrary();
  byId("welcome").hidden = Boolean(model);
  for (const tab of tabs) tab.ariaPressed = tab.dataset.view === view;
  for (const name in VIEWS) byId(name).hidden = !model || name !== view;
  if (model) VIEWS[view](model);
}

function show() {
  const reference = address().model;
  showViews();
  listing.ensure([reference], async (signal) => {
    await listModels(signal);
    showViews();
    if (reference && !findModel(reference))
      throw new Error(`This server has no model ${reference}: choose or upload one.`);
  });
}

for (const tab of tabs) tab.addEventListener("click", () => go({ view: tab.dataset.view }));
mirror(byId("plan"));
onSubmit(byId("plan"), () => {});
onAddress(show);
watchDrops(takeInputs);
watchAccess(() => {
  listing.cancel();
  show();
});
show();
