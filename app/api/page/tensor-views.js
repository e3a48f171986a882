// An output tensor as it is: its shape, range and first values, and a heat map where it is a grid.

import { downloadButton, html, note, warning } from "./dom.js";
import { counted, number, typed } from "./format.js";
import { decoded, elementCount, npy, statistics, unravelled } from "./tensors.js";

const FIRST_VALUES = 24;
const [LEAST_SIDE, MOST_SIDE] = [8, 8192];

/** The last axis that is longer than 1 runs upwards, and all before it to the right, as time does in a spectrogram. */
function heatMap({ shape, values }, { least, most }, isOverTime) {
  const axes = shape.filter((size) => size > 1);
  const [width, height] = [elementCount(axes.slice(0, -1)), axes.at(-1)];
  const isGrid = axes.length === 2 || (axes.length === 3 && isOverTime);
  if (!isGrid || Math.min(width, height) < LEAST_SIDE || Math.max(width, height) > MOST_SIDE) return null;
  const pixels = new ImageData(width, height);
  values.forEach((value, position) => {
    const level = (Number(value) - Number(least)) / (Number(most) - Number(least));
    const [x, y] = [Math.floor(position / height), height - 1 - (position % height)];
    pixels.data.set([20 + 235 * level, 24 + 206 * level, 70 + 20 * level, 255], 4 * (y * width + x));
  });
  const canvas = html("canvas", {
    width,
    height,
    class: "heat",
    role: "img",
    "aria-label": "The values as a heat map",
  });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return [
    canvas,
    note(`${width} steps from left to right, and the last axis's ${height} from the bottom up. Brighter is larger.`),
  ];
}

function numbersView(tensor, quantization, isOverTime) {
  const found = statistics(tensor.values);
  const { least, most, peak, notFinite } = found;
  const real = (code) => number((Number(code) - quantization.zero_point[0]) * quantization.scale[0]);
  const meaning = quantization?.scale.length === 1 && `, which stand for ${real(least)} to ${real(most)}`;
  return [
    peak >= 0 &&
      (meaning || tensor.values.length > 1) &&
      html(
        "p",
        {},
        `From ${number(least)} to ${number(most)}`,
        meaning,
        `. The largest is at [${unravelled(peak, tensor.shape).join(", ")}].`,
      ),
    notFinite > 0 && warning(`Not finite: ${counted(notFinite, "value")}.`),
    heatMap(tensor, found, isOverTime),
  ];
}

export function tensorView(name, tensor, quantization, isOverTime) {
  const { dtype, shape, values } = tensor;
  const written =
    dtype === "string" ? (text) => JSON.stringify(text) : dtype === "bool" ? (value) => `${Boolean(value)}` : number;
  const first = Array.from(values.slice(0, FIRST_VALUES), (value) => written(value)).join(", ");
  const json = () => new Blob([JSON.stringify({ dtype, shape, data: values })]);
  const [suffix, makeBlob] = Array.isArray(values) ? ["json", json] : ["npy", () => npy(tensor)];
  return html(
    "section",
    { class: "tensor" },
    html(
      "div",
      { class: "row" },
      html("h3", {}, `${name} ${typed(tensor)}`),
      downloadButton(`Download .${suffix}`, `${name}.${suffix}`, makeBlob),
    ),
    /int|float/.test(dtype) && numbersView(tensor, quantization, isOverTime),
    html("code", {}, first, values.length > FIRST_VALUES && ", …"),
    dtype.startsWith("complex") && note("Real and imaginary parts alternate."),
  );
}

export const tensorViews = (outputs, signature, isOverTime) =>
  signature.outputs.map(({ name, quantization }) => tensorView(name, decoded(outputs[name]), quantization, isOverTime));
