const STEPS = 200;
const SECONDS_A_STEP = 0.05;
const element = (id) => document.getElementById(id);

// The policy takes the raw observation and gives the final torque: there is nothing to scale or clip.
async function loadPolicy() {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create("policy.onnx");
  return async (observation) => {
    const { action } = await session.run({ obs: new ort.Tensor("float32", observation, [1, 3]) });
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

function show(step, angle, torque, total) {
  const degrees = (angle * 180) / Math.PI;
  element("rod").setAttribute("transform", `rotate(${-degrees})`);
  element("step").textContent = step;
  element("angle").textContent = degrees.toFixed(1);
  element("torque").textContent = torque.toFixed(2);
  element("return").textContent = total.toFixed(1);
}

async function playEpisode(policy, angle) {
  element("again").disabled = true;
  element("status").textContent = "Swinging up.";
  let pendulum = { angle, speed: 0 };
  let total = 0;
  for (let step = 1; step <= STEPS; step++) {
    const tick = new Promise((resolve) => setTimeout(resolve, 1000 * SECONDS_A_STEP));
    const torque = await policy([Math.cos(pendulum.angle), Math.sin(pendulum.angle), pendulum.speed]);
    pendulum = advance(pendulum, torque);
    total += pendulum.reward;
    show(step, pendulum.angle, torque, total);
    await tick;
  }
  element("status").textContent = "The episode is over.";
  element("again").disabled = false;
}

try {
  const policy = await loadPolicy();
  element("again").onclick = () => playEpisode(policy, Math.PI * (2 * Math.random() - 1));
  await playEpisode(policy, 3);
} catch (error) {
  element("status").textContent = `Failed: ${error.message}. Export policy.onnx and run npm install first.`;
}
