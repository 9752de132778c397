// Runs a module from build_wasm.sh, in a browser or in Node.js.

const ARRAYS = { float: Float32Array, int32_t: Int32Array, uint8_t: Uint8Array, bool: Uint8Array };
const PROBLEMS = { 1: "An input or a result holds NaN.", 2: "An index is out of range." };
const PAGE_BYTES = 65536;

// `bytes` are those of the .wasm file. Each call gives a policy with a state of its own.
export async function loadPolicy(bytes) {
  const { module, instance } = await WebAssembly.instantiate(bytes);
  const parameters = parametersOf(module);
  const c = instance.exports;

  // Growing the memory detaches the arrays over it, so all of it is reserved before any is made.
  const reserve = (size) => c.memory.grow(Math.ceil(size / PAGE_BYTES)) * PAGE_BYTES;
  const [p, seed] = [c.policy_size(), 8].map(reserve);
  const pointers = parameters.map(({ type, size }) => reserve(size * ARRAYS[type].BYTES_PER_ELEMENT));
  parameters.forEach((it, i) => (it.array = new ARRAYS[it.type](c.memory.buffer, pointers[i], it.size)));
  const inputs = parameters.filter((it) => it.isInput);
  const outputs = parameters.filter((it) => !it.isInput);
  const noise = inputs.at(-1).array;
  new Uint32Array(c.memory.buffer, seed, 2).set([0, 0].map(() => Math.random() * 2 ** 32));

  const failed = c.policy_self_test(p);
  if (failed > 0) throw new Error(`The module fails its self-test, at example ${failed}.`);

  return {
    reset: () => c.policy_reset(p),
    act(given) {
      for (const input of inputs) fill(input, given[input.name]);
      for (const name in given) {
        if (!inputs.some((it) => it.name === name)) throw new TypeError(`The policy has no input ${name}.`);
      }
      const status = c.policy_act(p, ...pointers);
      if (status) throw new Error(`The policy did not act. ${PROBLEMS[status]}`);
      const results = {};
      for (const { name, array } of outputs) results[name] = array.slice();
      return results;
    },
    ...(c.policy_draw_noise && {
      drawNoise() {
        c.policy_draw_noise(seed, noise.byteOffset);
        return noise.slice();
      },
    }),
  };
}

// Those of policy_act after the first, from the policy.h that the module carries.
function parametersOf(module) {
  const [section] = WebAssembly.Module.customSections(module, "header");
  if (!section) throw new Error("The module has no section named header. Build it with build_wasm.sh.");
  const header = new TextDecoder().decode(section);
  const declared = header.match(/^int policy_act\(policy_t \*p, ([^)]*)/m)[1];
  return [...declared.matchAll(/(const )?(\w+) \*(\w+)/g)].map(([, isInput, type, name]) => {
    const [, size] = header.match(new RegExp(`^#define POLICY_${name.toUpperCase()}_SIZE (\\d+)`, "m"));
    return { name, type, size: Number(size), isInput };
  });
}

function fill({ name, type, size, array }, values) {
  if (values?.length !== size) throw new TypeError(`${name} must be a flat array of length ${size}.`);
  array.set(values);
  if (type !== "bool" && values instanceof ARRAYS[type]) return;
  // A typed array turns a pixel of 0.5 or 256 into 0 without a word, and also null, which is JSON's NaN.
  for (let i = 0; i < size; i++) {
    const fits = type === "float" ? typeof values[i] === "number" : array[i] == values[i];
    if (!fits || (type === "bool" && array[i] > 1)) {
      throw new RangeError(`${name}[${i}] is ${values[i]}, which does not fit the type ${type}.`);
    }
  }
}
