// Everything on the page is built here, from text nodes, so that no name in a model can become markup.

const SVG = "http://www.w3.org/2000/svg";
const isAbsent = (value) => value === null || value === undefined || value === false;

export const byId = (id) => document.getElementById(id);

/** Replaces the element's children. Lists are flattened, and null, undefined and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => !isAbsent(child)));
  return element;
}

// A function is a listener. Styles are set one by one, since the page's policy forbids the attribute.
function built(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (!isAbsent(value)) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export const html = (tag, attributes, ...children) => built(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => built(document.createElementNS(SVG, tag), attributes, children);

export const button = (label, click, attributes = {}) =>
  html("button", { type: "button", click, ...attributes }, label);
export const link = (label, click, attributes = {}) => button(label, click, { class: "link", ...attributes });
export const option = (value, label = value) => html("option", { value }, label);
export const note = (...text) => html("p", { class: "faint" }, text);
export const warning = (...text) => html("p", { class: "warning" }, text);
export const folded = (title, ...content) => html("details", {}, html("summary", {}, title), content);

export function table(columns, rows) {
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(tag, {}, cell)),
    );
  return html(
    "table",
    {},
    row("th", columns),
    rows.map((cells) => row("td", cells)),
  );
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Has the browser save the blob as a file. */
export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const downloadButton = (label, name, makeBlob) => button(label, async () => download(name, await makeBlob()));
