// A recording's classes over time: a row for each, darker where its score is higher.

import { html, note, svg } from "./dom.js";
import { classLabel, counted, number } from "./format.js";

const MOST_ROWS = 10;
const seconds = (time) => `${+time.toFixed(2)} s`;

/** `windows` are the results for one recording, in order. A click on one plays the file from there. */
export function timeline(windows, file) {
  const player = file && html("audio", { controls: "", preload: "none", src: URL.createObjectURL(file) });
  const length = windows.at(-1).end;
  // Windows may overlap, so each is drawn up to the start of the next.
  const cells = windows.flatMap(({ start, end, classes = [] }, position) =>
    classes.map((found) => ({ ...found, start, end: Math.min(end, windows[position + 1]?.start ?? end) })),
  );
  const byClass = Map.groupBy(
    cells.toSorted((a, b) => b.score - a.score),
    ({ head, index }) => `${head}:${index}`,
  );
  const rows = [...byClass.values()].slice(0, MOST_ROWS);
  const highest = Math.max(rows[0]?.[0].score ?? 1, 1);
  function play(start) {
    player.currentTime = start;
    player.play();
  }
  const cell = ({ start, end, score }) =>
    svg(
      "rect",
      {
        x: start,
        width: end - start,
        height: 1,
        opacity: Math.max(score / highest, 0.05),
        click: player && (() => play(start)),
      },
      svg("title", {}, `${seconds(start)} to ${seconds(end)}: ${number(score)}`),
    );
  const row = (found) => [
    html("span", {}, classLabel(found[0])),
    svg("svg", { viewBox: `0 0 ${length} 1`, preserveAspectRatio: "none" }, found.map(cell)),
    html("span", { class: "faint" }, `${number(found[0].score)} at ${seconds(found[0].start)}`),
  ];
  const axis = html(
    "span",
    { class: "axis faint" },
    [0, length / 2, length].map((time) => html("span", {}, seconds(time))),
  );
  return [
    html("div", { class: "timeline" }, rows.map(row), html("span", {}), axis),
    note(
      `${counted(windows.length, "window")}, with the ${counted(rows.length, "class", "classes")} that scored highest. Darker is higher.`,
    ),
    player,
  ];
}
