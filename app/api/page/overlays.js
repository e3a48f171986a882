// A result drawn on the picture that it came from: boxes, keypoints, a mask, or a new picture.

import { html } from "./dom.js";
import { classLabel } from "./format.js";
import { base64Bytes } from "./tensors.js";

const [LEAST_SIDE, MOST_SIDE] = [640, 2048];
const FAINT_SCORE = 0.3;
const MASK_OPACITY = 140;
const PALETTE = [
  [230, 25, 75],
  [0, 130, 200],
  [60, 180, 75],
  [245, 130, 48],
  [145, 30, 180],
  [0, 160, 160],
  [240, 50, 230],
  [170, 110, 40],
  [128, 128, 0],
  [0, 0, 160],
  [128, 0, 0],
  [90, 90, 90],
];
const LIMBS = ["ear eye", "shoulder elbow", "elbow wrist", "shoulder hip", "hip knee", "knee ankle"];
// Pairs of keypoints, by their names in COCO.
const SKELETON = [
  ...["left", "right"].flatMap((side) => [
    ...LIMBS.map((limb) => limb.split(" ").map((end) => `${side}_${end}`)),
    ["nose", `${side}_eye`],
  ]),
  ["left_shoulder", "right_shoulder"],
  ["left_hip", "right_hip"],
];

const channels = (index) => PALETTE[index % PALETTE.length];
export const colour = (index) => `rgb(${channels(index).join(" ")})`;
export const pngBlob = (text) => new Blob([base64Bytes(text)], { type: "image/png" });

/** The file as a bitmap after its EXIF turn, or null if the browser cannot show it. The server reads more formats. */
export const bitmapOf = async (file) => (file ? createImageBitmap(file).catch(() => null) : null);

/** Without the picture, the canvas is just large enough for the result. */
function extentOf({ detections = [], keypoints = [], extent = [0, 0, 1, 1] }) {
  const boxes = [extent, ...detections.map(({ box }) => box), ...keypoints.map(({ x, y }) => [x, y, 10, 10])];
  return {
    width: Math.max(...boxes.map((box) => box[0] + box[2])),
    height: Math.max(...boxes.map((box) => box[1] + box[3])),
  };
}

function drawKeypoints(context, keypoints, unit) {
  const byName = new Map(keypoints.map((point) => [point.name, point]));
  const isSure = (point) => point && (point.score ?? 1) >= FAINT_SCORE;
  context.strokeStyle = "#ffe119";
  for (const ends of SKELETON.map((names) => names.map((name) => byName.get(name)))) {
    if (ends.every(isSure)) context.stroke(new Path2D(`M${ends.map(({ x, y }) => `${x} ${y}`).join("L")}`));
  }
  [context.strokeStyle, context.fillStyle] = ["#fff", colour(0)];
  for (const point of keypoints) {
    context.globalAlpha = isSure(point) ? 1 : 0.3;
    context.beginPath();
    context.arc(point.x, point.y, 2.5 * unit, 0, 2 * Math.PI);
    context.stroke();
    context.fill();
  }
  context.globalAlpha = 1;
}

function drawDetection(context, detection, unit) {
  const [[x, y, width, height], text] = [detection.box, `${classLabel(detection)} ${detection.score.toFixed(2)}`];
  context.strokeStyle = context.fillStyle = colour(detection.index);
  context.save();
  context.translate(x + width / 2, y + height / 2);
  context.rotate(detection.angle ?? 0);
  context.strokeRect(-width / 2, -height / 2, width, height);
  context.restore();
  const [left, top] = [Math.max(x, 0), Math.max(y - 11 * unit, 0)];
  context.fillRect(left, top, context.measureText(text).width + 4 * unit, 11 * unit);
  context.fillStyle = "#fff";
  context.fillText(text, left + 2 * unit, top + 8 * unit);
  drawKeypoints(context, detection.keypoints ?? [], unit);
}

/** Each class in its colour. Class 0 is the background, and stays clear. */
async function colouredMask(mask) {
  const indices = await createImageBitmap(pngBlob(mask), { colorSpaceConversion: "none" });
  const context = new OffscreenCanvas(indices.width, indices.height).getContext("2d");
  context.drawImage(indices, 0, 0);
  const pixels = context.getImageData(0, 0, indices.width, indices.height);
  for (let at = 0; at < pixels.data.length; at += 4) {
    pixels.data.set([...channels(pixels.data[at]), pixels.data[at] && MASK_OPACITY], at);
  }
  context.putImageData(pixels, 0, 0);
  return context.canvas;
}

/** A canvas with the picture, which may be null, under the result. Results are in the picture's pixels. */
export async function annotated(picture, result) {
  const { width, height } = picture ?? extentOf(result);
  const side = Math.max(width, height);
  const scale = Math.min(Math.max(side, LEAST_SIDE), MOST_SIDE) / side;
  const size = { width: Math.ceil(width * scale), height: Math.ceil(height * scale) };
  const canvas = html("canvas", { ...size, role: "img", "aria-label": `${result.input}, with its result` });
  const [context, unit] = [canvas.getContext("2d"), side / 320];
  context.scale(scale, scale);
  if (picture) context.drawImage(picture, 0, 0);
  if (result.mask) context.drawImage(await colouredMask(result.mask), ...(result.extent ?? [0, 0, width, height]));
  Object.assign(context, { lineWidth: 1.3 * unit, font: `${8 * unit}px system-ui, sans-serif` });
  for (const detection of result.detections?.toReversed() ?? []) drawDetection(context, detection, unit);
  drawKeypoints(context, result.keypoints ?? [], unit);
  return canvas;
}

export async function generated({ image, input }) {
  const bitmap = await createImageBitmap(pngBlob(image));
  const canvas = html("canvas", {
    width: bitmap.width,
    height: bitmap.height,
    role: "img",
    "aria-label": `The picture made from ${input}`,
  });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas;
}
