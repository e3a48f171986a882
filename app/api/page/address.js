// What the page shows is kept in the URL's fragment, so that links, reloads and Back all work.

const DEFAULTS = { view: "split", target: "ml-drift" };
const PLAN = ["target", "max_delegated_partitions", "allow_quant_ops", "opencl"];
const listeners = [];

export const picked = (object, names) =>
  Object.fromEntries(names.filter((name) => name in object).map((name) => [name, object[name]]));

const withoutBlanks = (entries) => entries.filter(([, value]) => (value ?? "") !== "");

/** The state, as texts by name. A fragment that is only an id or a name opens that model. */
export function address() {
  const fragment = location.hash.slice(1);
  const entries = fragment.includes("=") ? [...new URLSearchParams(fragment)] : [["model", fragment]];
  return { ...DEFAULTS, ...Object.fromEntries(withoutBlanks(entries)) };
}

/** The settings that decide the split. */
export const plan = () => picked(address(), PLAN);

export function onAddress(listener) {
  listeners.push(listener);
  addEventListener("popstate", listener);
}

function write(state, isStep) {
  const entries = withoutBlanks(Object.entries(state)).filter(([name, value]) => DEFAULTS[name] !== value);
  const fragment = `#${new URLSearchParams(entries)}`;
  history[isStep && fragment !== (location.hash || "#") ? "pushState" : "replaceState"](null, "", fragment);
  for (const listener of listeners) listener();
}

/** Changes part of the state, as a step that Back undoes. A blank value removes its name. */
export const go = (changes) => write({ ...address(), ...changes }, true);

/** The same without a step, for a change that is too small to go back over. */
export const amend = (changes) => write({ ...address(), ...changes }, false);

/** Opens a model. The view and the plan carry over, and nothing that was about the last model does. */
export const goToModel = (model, changes = {}) => write({ model, view: address().view, ...plan(), ...changes }, true);

/** Keeps each named field of the form equal to the state of that name. */
export function mirror(form) {
  const shown = new Map();
  function show() {
    const state = address();
    // A field whose state has not changed may be half typed.
    for (const field of form.querySelectorAll("[name]")) {
      const value = state[field.name] ?? "";
      if (shown.get(field) !== value) field.value = value;
      shown.set(field, value);
    }
  }
  form.addEventListener("change", ({ target }) => target.name && go({ [target.name]: target.value.trim() }));
  onAddress(show);
  show();
}
