import { loadPolicy } from "./load_policy.mjs";

const STEPS = 200;
const SECONDS_A_STEP = 0.05;
const element = (id) => document.getElementById(id);

// Each policy takes the raw observation and gives the final torque: there is nothing to scale or clip.
async function loadWasm() {
  const response = await fetch("policy.wasm");
  if (!response.ok) throw new Error("policy.wasm is missing");
  const policy = await loadPolicy(await response.arrayBuffer());
  return (obs) => policy.act({ obs }).action[0];
}

async function loadOnnx() {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create("policy.onnx");
  return async (obs) => {
    const { action } = await session.run({ obs: new ort.Tensor("float32", obs, [1, 3]) });
    return action.data[0];
  };
}

// Gymnasium's Pendulum-v1. The angle is zero when the rod is upright.
function advance({ angle, speed }, torque) {
  const reward = -(angle ** 2 + 0.1 * speed ** 2 + 0.001 * torque ** 2);
  speed = Math.max(-8, Math.min(8, speed + (15 * Math.sin(angle) + 3 * torque) * SECONDS_A_STEP));
  angle += speed * SECONDS_A_STEP;
  return { angle: Math.atan2(Math.sin(angle), Math.cos(angle)), speed, reward };
}

// Gives a function that plays one episode in this panel. If one panel fails, the other still plays.
function player(panel, loading, advice) {
  panel.append(element("panel").content.cloneNode(true));
  const show = (name, text) => (panel.querySelector(`.${name}`).textContent = text);

  async function playEpisode(policy, angle) {
    show("status", "Swinging up.");
    let pendulum = { angle, speed: 0 };
    let total = 0;
    for (let step = 1; step <= STEPS; step++) {
      const tick = new Promise((resolve) => setTimeout(resolve, 1000 * SECONDS_A_STEP));
      const torque = await policy([Math.cos(pendulum.angle), Math.sin(pendulum.angle), pendulum.speed]);
      pendulum = advance(pendulum, torque);
      total += pendulum.reward;
      const degrees = (pendulum.angle * 180) / Math.PI;
      panel.querySelector(".rod").setAttribute("transform", `rotate(${-degrees})`);
      show("step", step);
      show("angle", degrees.toFixed(1));
      show("torque", torque.toFixed(2));
      show("return", total.toFixed(1));
      await tick;
    }
    show("status", "The episode is over.");
  }

  return (angle) =>
    loading
      .then((policy) => playEpisode(policy, angle))
      .catch((error) => show("status", `Failed (${error.message}). ${advice}`));
}

const players = [
  player(element("wasm"), loadWasm(), "Build policy.wasm with build_wasm.sh first."),
  player(element("onnx"), loadOnnx(), "Export policy.onnx and run npm install first."),
];

async function playBoth(angle) {
  element("again").disabled = true;
  await Promise.all(players.map((play) => play(angle)));
  element("again").disabled = false;
}

element("loading").remove();
element("again").onclick = () => playBoth(Math.PI * (2 * Math.random() - 1));
await playBoth(3);
