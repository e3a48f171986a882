// A field for each of a model's inputs, which is a file, typed values, random ones or zeros.

import { byId, fill, html, option } from "./dom.js";
import { counted, typed } from "./format.js";
import { elementCount, randomTensor, typedTensor, zeroTensor } from "./tensors.js";

const MOST_TYPED = 256;
const LONGEST_QUOTE = 60;
const SOURCES = { file: "A file", typed: "Typed values", random: "Random values", zeros: "Zeros" };
const FILES = { image: "Pictures or .npy", audio: "Recordings or .npy" };
const quoted = (text) => `“${text.length > LONGEST_QUOTE ? `${text.slice(0, LONGEST_QUOTE)}…` : text}”`;
let fields = [];

class TensorField {
  constructor(input, isMain, takes) {
    this.input = input;
    const isMedia = isMain && takes in FILES;
    const isTypable = !isMedia && elementCount(input.shape) <= MOST_TYPED && !input.dtype.startsWith("complex");
    const sources = Object.keys(SOURCES).filter((source) => source !== "typed" || isTypable);
    const labelled = (what) => ({ "aria-label": `${what} for ${input.name}` });
    const hint =
      input.dtype === "string"
        ? "A string on each line"
        : `${counted(elementCount(input.shape), "number")}, with commas or spaces`;
    this.source = html(
      "select",
      { ...labelled("Source"), change: () => this.showSource() },
      sources.map((each) => option(each, SOURCES[each])),
    );
    this.source.value = isTypable ? "typed" : "file";
    this.picker = html("input", { ...labelled("File"), type: "file", multiple: isMain && "" });
    this.files = html("label", {}, isMedia ? FILES[takes] : "A .npy, a picture or a recording", this.picker);
    this.text = html("textarea", {
      ...labelled("Values"),
      rows: 2,
      placeholder: input.shape.includes(-1) ? `${hint}, or a multiple` : hint,
    });
    const title = html("span", {}, html("b", {}, input.name), " ", typed(input));
    this.element = html(
      "div",
      { class: "input" },
      html("div", { class: "row" }, title, this.source),
      this.files,
      this.text,
    );
    this.showSource();
  }

  showSource() {
    this.files.hidden = this.source.value !== "file";
    this.text.hidden = this.source.value !== "typed";
  }

  take(files) {
    const transfer = new DataTransfer();
    for (const file of files) transfer.items.add(file);
    this.picker.files = transfer.files;
    this.source.value = "file";
    this.showSource();
    this.picker.dispatchEvent(new Event("input", { bubbles: true }));
  }

  read() {
    const { name } = this.input;
    if (this.source.value === "random") return { name, tensor: randomTensor(this.input), said: "random values" };
    if (this.source.value === "zeros") return { name, tensor: zeroTensor(this.input), said: "zeros" };
    if (this.source.value === "typed")
      return { name, tensor: typedTensor(this.text.value, this.input), said: quoted(this.text.value) };
    const files = [...this.picker.files];
    if (!files.length) throw new Error(`Choose a file for the input ${name}, or give it random values.`);
    return { name, files, said: files.map((file) => file.name).join(", ") };
  }
}

class TextField {
  text = html("textarea", { rows: 4 });
  element = html("label", { class: "input" }, "Text", this.text);

  read() {
    const text = this.text.value;
    if (!text.trim()) throw new Error("Type a text first.");
    return { name: "text", text, said: quoted(text) };
  }
}

/** The largest input comes first. It is the one that a prediction is about. */
export function offerInputs({ inputs }, takes, isText) {
  const main = inputs.toSorted((a, b) => elementCount(b.shape) - elementCount(a.shape))[0];
  const ordered = inputs.toSorted((a, b) => (b === main) - (a === main));
  fields = isText ? [new TextField()] : ordered.map((input) => new TensorField(input, input === main, takes));
  fill(
    byId("inputs"),
    fields.map(({ element }) => element),
  );
}

/** For each input its `name`, how a result cites it as `said`, and one of `files`, `tensor` and `text`. */
export const readInputs = () => fields.map((field) => field.read());

/** Gives the files to the first input, and says whether it takes any. */
export function giveFiles(files) {
  fields[0]?.take?.(files);
  return Boolean(fields[0]?.take);
}
