import { byId, counted, fill, html, table, typed } from "./dom.js";
import { ask, settings } from "./server.js";

const TOP = 5;
const TRIAL_LENGTH = 32;
const RANGES = { uint8: [0, 256], int8: [-128, 128] };
const fields = () => byId("run").elements;
const signatureOf = (model) => model.signatures.find(({ key }) => key === fields().signature.value);

export function offer(model) {
  fill(fields().signature, model.signatures.map(({ key }) => html("option", { value: key }, key)));
  byId("signatures").hidden = model.signatures.length < 2;
  byId("run").hidden = !model.runnable;
  fill(byId("result"), !model.runnable && html("p", { class: "warning" }, model.problem));
  offerFiles(model);
}

export function offerFiles(model) {
  const picker = (input) =>
    html("label", {}, `${input.name} ${typed(input)}: a photo, WAV or .npy`, html("input", { type: "file", required: "" }));
  fill(byId("files"), (signatureOf(model)?.inputs ?? []).map(picker));
}

// Wide integers are mostly indices or masks, so they are 0 or 1.
function randomValue(dtype) {
  if (dtype === "string") return "a";
  if (dtype.startsWith("complex")) return [Math.random(), Math.random()];
  if (dtype.includes("float")) return +Math.random().toFixed(3);
  const [lowest, past] = RANGES[dtype] ?? [0, 2];
  return lowest + Math.floor(Math.random() * (past - lowest));
}

function randomTensor(dtype, [size, ...rest], isFirst = true) {
  if (size === undefined) return randomValue(dtype);
  return Array.from({ length: size >= 0 ? size : isFirst ? 1 : TRIAL_LENGTH }, () => randomTensor(dtype, rest, false));
}

function request(model, isRandom) {
  const { inputs } = signatureOf(model);
  const body = new FormData(byId("run"));
  const texts = { ...settings(), model_id: model.id, top_k: TOP, output_encoding: "b64" };
  for (const [name, value] of Object.entries(texts)) body.set(name, value);
  if (isRandom) {
    const values = inputs.map(({ name, dtype, shape }) => [name, randomTensor(dtype, shape)]);
    body.set("inputs", JSON.stringify(Object.fromEntries(values)));
  } else {
    byId("files").querySelectorAll("input").forEach((picker, index) => body.append(inputs[index].name, picker.files[0]));
  }
  return body;
}

export async function run(model, isRandom) {
  fill(byId("result"));
  const { outputs, top, execution } = await ask("infer", { method: "POST", body: request(model, isRandom) });
  const ran = new Set(execution.partitions.map(({ backend, device }) => `${backend} (${device})`));
  const scores = (ranked) => (Array.isArray(ranked[0]) ? ranked[0] : ranked);
  const row = ({ index, label, score }) => [index, label ?? "", score?.toPrecision(4) ?? "not finite"];
  fill(
    byId("result"),
    html(
      "p",
      {},
      `Ran in ${execution.compute_ms} ms as ${counted(execution.partitions.length, "partition")}, on `,
      `${[...ran].join(" and ")}, at the precision ${execution.precision}.`,
      execution.batch_size > 1 && " These are the first sample's scores.",
    ),
    Object.entries(outputs).map(([name, tensor]) => [
      html("h3", {}, `${name} ${typed(tensor)}`),
      Object.hasOwn(top, name) && table(["Index", "Label", "Score"], scores(top[name]).map(row)),
    ]),
  );
  byId("result").scrollIntoView({ block: "nearest" });
}
