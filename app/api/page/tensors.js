// Tensors as `{dtype, shape, values}` with flat values: typed in, made at random, read from a reply, and saved as .npy.

import { counted, typed } from "./format.js";

// For each type, the array that holds it and NumPy's code for it. A complex number takes two elements.
const TYPES = {
  bool: [Uint8Array, "|b1"],
  int8: [Int8Array, "|i1"],
  uint8: [Uint8Array, "|u1"],
  int16: [Int16Array, "<i2"],
  uint16: [Uint16Array, "<u2"],
  int32: [Int32Array, "<i4"],
  uint32: [Uint32Array, "<u4"],
  int64: [BigInt64Array, "<i8"],
  uint64: [BigUint64Array, "<u8"],
  float32: [Float32Array, "<f4"],
  float64: [Float64Array, "<f8"],
  complex64: [Float32Array, "<c8"],
  complex128: [Float64Array, "<c16"],
};
const RANDOM_RANGES = { uint8: [0, 256], int8: [-128, 128] };
// For a dimension of any length, other than the batch.
const TRIAL_LENGTH = 32;

export const hasBinaryForm = ({ dtype }) => dtype in TYPES;
export const elementCount = (shape) => shape.reduce((count, size) => count * Math.abs(size), 1);
export const base64Bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export function decoded({ dtype, shape, b64, data }) {
  const values = b64 === undefined ? [data].flat(Infinity) : new TYPES[dtype][0](base64Bytes(b64).buffer);
  return { dtype, shape, values };
}

export const encoded = ({ shape, values }) => ({ shape, data: values });

/** `values` must be a typed array of the tensor's type. */
export function npy({ dtype, shape, values }) {
  const fields = `{'descr': '${TYPES[dtype][1]}', 'fortran_order': False, 'shape': (${shape.map((size) => `${size},`).join(" ")})}`;
  const header = `${fields.padEnd(Math.ceil((fields.length + 11) / 64) * 64 - 11)}\n`;
  return new Blob([Uint8Array.of(0x93), "NUMPY", Uint8Array.of(1, 0), Uint16Array.of(header.length), header, values]);
}

/** An input as .npy in the widest type of its kind, so that the server refuses what the model's type cannot hold. */
export function widenedNpy({ shape, values }) {
  if (values.every((value) => typeof value === "boolean"))
    return npy({ dtype: "bool", shape, values: Uint8Array.from(values) });
  if (values.every(Number.isInteger)) return npy({ dtype: "int64", shape, values: BigInt64Array.from(values, BigInt) });
  return npy({ dtype: "float64", shape, values: Float64Array.from(values) });
}

// Wide integers are mostly indices or masks, so they are 0 or 1.
function randomValue(dtype) {
  if (dtype === "string") return "a";
  if (dtype === "bool") return Math.random() < 0.5;
  if (dtype.startsWith("complex")) return [Math.random(), Math.random()];
  if (dtype.includes("float")) return +Math.random().toFixed(3);
  const [lowest, past] = RANDOM_RANGES[dtype] ?? [0, 2];
  return lowest + Math.floor(Math.random() * (past - lowest));
}

const zero = (dtype) => ({ string: "", bool: false, complex64: [0, 0], complex128: [0, 0] })[dtype] ?? 0;

function filledTensor({ dtype, shape: declared }, makeValue) {
  const shape = declared.map((size, axis) => (size >= 0 ? size : axis ? TRIAL_LENGTH : 1));
  return { shape, values: Array.from({ length: elementCount(shape) }, () => makeValue(dtype)) };
}

export const randomTensor = (input) => filledTensor(input, randomValue);
export const zeroTensor = (input) => filledTensor(input, zero);

function typedValue(word, { name, dtype }) {
  if (dtype === "bool" && /^(true|false|0|1)$/i.test(word)) return /^(true|1)$/i.test(word);
  const value = Number(word.replace("−", "-"));
  if (!Number.isFinite(value)) throw new Error(`Input ${name} has "${word}", which is no finite number.`);
  if (dtype.includes("int") && Math.abs(value) > Number.MAX_SAFE_INTEGER) {
    throw new Error(`Input ${name} has ${word}, which a browser would round: send it in a .npy file.`);
  }
  return value;
}

/** Numbers apart by spaces or commas, or a string on each line. The last dimension of any length takes up the count. */
export function typedTensor(text, input) {
  const words =
    input.dtype === "string" ? text.replace(/\n$/, "").split("\n") : text.split(/[\s,;[\]()]+/).filter(Boolean);
  const values = input.dtype === "string" ? words : words.map((word) => typedValue(word, input));
  const [fixed, free] = [elementCount(input.shape), input.shape.lastIndexOf(-1)];
  const shape = input.shape.map((size, axis) => (axis === free ? values.length / fixed : Math.abs(size)));
  if (!values.length || !shape.every(Number.isInteger) || elementCount(shape) !== values.length) {
    const wanted = `${free < 0 ? "" : "a multiple of "}${counted(fixed, "value")}`;
    throw new Error(`Input ${input.name} ${typed(input)} takes ${wanted}, not ${values.length}.`);
  }
  return { shape, values };
}

/** The least and greatest of the finite values, the flat position of the greatest, and how many are not finite. */
export function statistics(values) {
  const found = { least: Infinity, most: -Infinity, peak: -1, notFinite: 0 };
  values.forEach((value, position) => {
    if (!Number.isFinite(Number(value))) return found.notFinite++;
    if (value < found.least) found.least = value;
    if (value > found.most) [found.most, found.peak] = [value, position];
  });
  return found;
}

export const unravelled = (position, shape) =>
  shape.map((size, axis) => Math.floor(position / elementCount(shape.slice(axis + 1))) % size);
