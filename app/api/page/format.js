// Numbers, shapes and names as the page writes them.

export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const whole = (count) => count.toLocaleString("en");
export const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;
export const typed = (tensor) => `${tensor.dtype}[${tensor.shape.join(",")}]`;
export const yesOrNo = (holds) => (holds ? "yes" : "no");
export const sentence = (text) => (/[.!?]$/.test(text) ? text : `${text}.`);
export const stem = (path) => path.replace(/^.*\//, "").replace(/(?<=.)\.[^.]*$/, "");
export const modelLabel = ({ id, names }) => names[0] ?? id.slice(0, 12);
export const classLabel = ({ index, label }) => label || `class ${index}`;

/** Never rounds to 0% or 100%, which mean none and all. */
export function percent(value) {
  if (value > 0 && value < 0.1) return "<0.1%";
  return `${value > 99 ? Math.floor(value * 10) / 10 : +value.toFixed(1)}%`;
}

/** An integer in full, and any other number to four digits. The server sends null for one that is not finite. */
export function number(value) {
  if (value === null) return "not finite";
  return typeof value !== "number" || Number.isSafeInteger(value) ? `${value}` : `${+value.toPrecision(4)}`;
}
