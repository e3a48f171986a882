// A reply of `predict`, with a view for each input.

import { downloadButton, html, note, table, warning } from "./dom.js";
import { classLabel, number, percent, stem } from "./format.js";
import { annotated, bitmapOf, colour, generated, pngBlob } from "./overlays.js";
import { tensorView } from "./tensor-views.js";
import { timeline } from "./timeline.js";

const MOST_ROWS = 100;

const swatch = (index) => html("span", { class: "swatch", style: { background: colour(index) } });
const meter = (score) => score >= 0 && score <= 1 && html("meter", { value: score });
const rowsOf = (items, row) => items.slice(0, MOST_ROWS).map(row);
const listed = (columns, items, row) =>
  items.length ? table(columns, rowsOf(items, row)) : note("Nothing scored above the threshold.");

const TABLES = {
  classification: ({ classes }) =>
    listed(["Class", "Index", "Score", ""], classes, (found) => [
      [found.head && `${found.head}: `, classLabel(found)],
      found.index,
      number(found.score),
      meter(found.score),
    ]),
  detection: ({ detections }) =>
    listed(["Class", "Score", "x, y, width, height"], detections, (found) => [
      [swatch(found.index), classLabel(found)],
      number(found.score),
      found.box.join(", "),
    ]),
  segmentation: ({ classes }) =>
    listed(["Class", "Share"], classes, (found) => [
      [found.index > 0 && swatch(found.index), classLabel(found)],
      percent(100 * found.share),
    ]),
  keypoints: ({ keypoints }) =>
    listed(["Keypoint", "x", "y", "Score"], keypoints, ({ name, x, y, score }, index) => [
      name ?? index,
      number(x),
      number(y),
      number(score),
    ]),
  embedding: ({ embedding }) =>
    tensorView("embedding", { dtype: "float32", shape: [embedding.length], values: Float32Array.from(embedding) }),
  image: () => null,
};

async function singleView(task, result, file) {
  const picture = await bitmapOf(file);
  const isDrawnOn = ["detection", "segmentation", "keypoints"].includes(task);
  const canvas = (picture || isDrawnOn) && (await annotated(picture, result));
  picture?.close();
  const name = (what) => `${stem(result.input)}-${what}.png`;
  return [
    html("div", { class: "pair" }, canvas, result.image && (await generated(result)), TABLES[task](result)),
    result.truncated && warning("The text is longer than the model takes, so only its start was read."),
    isDrawnOn && !picture && note("The browser cannot show this input, so the result is drawn alone."),
    html(
      "p",
      { class: "row" },
      isDrawnOn &&
        downloadButton("Download the picture", name(task), () => new Promise((resolve) => canvas.toBlob(resolve))),
      result.image && downloadButton("Download the picture", name("result"), () => pngBlob(result.image)),
      result.mask && downloadButton("Download the mask", name("mask"), () => pngBlob(result.mask)),
    ),
  ];
}

function recordingView(task, windows, file) {
  if (task === "classification") return timeline(windows, file);
  const values = Float32Array.from(windows.flatMap(({ embedding }) => embedding));
  return tensorView("embedding", { dtype: "float32", shape: [windows.length, values.length / windows.length], values });
}

/** The results of each input. Those of a recording or a video are its windows or frames, which follow one another. */
function byInput(results) {
  const groups = [];
  for (const result of results) {
    const last = groups.at(-1)?.at(-1);
    if (last?.input === result.input && last.start !== undefined && (result.start ?? Infinity) > last.start)
      groups.at(-1).push(result);
    else groups.push([result]);
  }
  return groups;
}

/** `files` are those that were sent, in order, and empty for other inputs. */
export async function predictionViews(reply, files) {
  const [views, groups] = [[], byInput(reply.results)];
  for (const [position, group] of groups.entries()) {
    const [good, errors] = [group.filter(({ error }) => !error), new Set(group.map(({ error }) => error))];
    const view =
      good.length > 0 &&
      (good[0].start === undefined || good[0].frame !== undefined
        ? await singleView(reply.task, good[0], files[position])
        : recordingView(reply.task, good, files[position]));
    const frames =
      good[0]?.frame !== undefined && note(`This is the first of ${good.length} frames. The JSON has them all.`);
    const problems = [...errors].map((error) => error && html("p", { class: "problem" }, error));
    views.push(html("section", {}, groups.length > 1 && html("h3", {}, group[0].input), problems, frames, view));
  }
  const json = () => new Blob([JSON.stringify(reply, null, 2)], { type: "application/json" });
  return [views, html("p", {}, downloadButton("Download as JSON", `${reply.task}.json`, json))];
}
