// Times the three contenders in the folder that run.py names, on the observations that it sends.

import { readFileSync } from "node:fs";
import { loadPolicy } from "../../examples/browser/load_policy.mjs";
import * as ort from "../../examples/browser/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const ROUNDS = 300;
const ROUND_MILLISECONDS = 3;

const read = (file) => readFileSync(`${process.argv[2]}/${file}`);
const { type, shape, rows } = JSON.parse(readFileSync(0, "utf8"));
const observations = rows.map((row) => (type === "uint8" ? Uint8Array : Float32Array).from(row));

const contenders = {};
for (const name of ["simd128", "plain"]) {
  const policy = await loadPolicy(read(`${name}.wasm`));
  contenders[name] = (obs) => policy.act({ obs }).action;
}
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(read("policy.onnx"));
contenders["onnxruntime-web"] = async (obs) =>
  (await session.run({ obs: new ort.Tensor(type, obs, [1, ...shape]) })).action.data;

const results = {};
for (const [name, act] of Object.entries(contenders)) {
  results[name] = { actions: [], microseconds: Infinity };
  for (const obs of observations) results[name].actions.push(Array.from(await act(obs), Number));
}

// They take turns, and each keeps its best round, so that other work on the machine counts for little.
let next = 0;
for (let round = 0; round < ROUNDS; round++) {
  for (const [name, act] of Object.entries(contenders)) {
    const start = performance.now();
    let calls = 0;
    for (; performance.now() - start < ROUND_MILLISECONDS; calls++) {
      const action = act(observations[next++ % observations.length]);
      if (action instanceof Promise) await action;
    }
    results[name].microseconds = Math.min(results[name].microseconds, (1000 * (performance.now() - start)) / calls);
  }
}
console.log(JSON.stringify(results));
