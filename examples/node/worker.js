// node worker.js: a worker on the Work stream, as docs/protocol.md describes it.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { api, mayRepeat, stubsOf, tenant } from "./cluster.js";
import { Cancelled, Durable, TimedOut, encode } from "./durable.js";

const SLOTS = 16;
const HEARTBEAT_MS = 1000;
const SILENCE_MS = 3000;

const handlers = {
  async square({ n }, { signal }) {
    await sleep(200, null, { signal });
    return n * n;
  },

  // A durable function. It runs from the top after each wait, but a recorded step does not.
  async order({ sides }, durable) {
    await durable.step("charge", (key) => console.log(`charged with the key ${key}`));
    try {
      await durable.sleep(0.1);
      if (await durable.receive("approval", 3600)) {
        const children = [];
        for (const n of sides) children.push(await durable.start("square", { n }));
        return await durable.join(children);
      }
    } catch (error) {
      if (!(error instanceof Cancelled || error instanceof TimedOut)) throw error;
    }
    await durable.step("refund", (key) => console.log(`refunded with the key ${key}`));
    return [];
  },
};

const worker = { tenant, sessionId: randomUUID(), name: "node", types: Object.keys(handlers) };
const held = new Map(); // each lease, from its delivery until its receipt
const keyOf = ({ taskId, fencingToken }) => `${fencingToken} ${taskId}`;
let stream;
let heartbeat = 0;

async function run(task) {
  const lease = { taskId: task.id, fencingToken: task.fencingToken };
  if (held.has(keyOf(lease))) return;
  const attempt = { lease, stop: new AbortController() };
  held.set(keyOf(lease), attempt);
  console.log(`started ${task.id}`);
  const durable = new Durable(task, attempt.stop.signal);
  let ending;
  try {
    await durable.load();
    const result = await handlers[task.type](JSON.parse(task.payload), durable);
    ending = { outcome: "OUTCOME_SUCCEEDED", result: encode(result) };
  } catch (error) {
    const isCancelled = attempt.stop.signal.aborted || error instanceof Cancelled;
    ending = { outcome: isCancelled ? "OUTCOME_CANCELLED" : "OUTCOME_FAILED", error: String(error) };
  }
  attempt.report = { ...lease, ...(durable.ending ?? ending) };
  stream?.write({ reports: [attempt.report] });
}

async function serve(stub, streamNumber) {
  const opened = (stream = stub.Work());
  const attempts = [...held.values()];
  opened.write({
    hello: { worker, streamNumber, held: attempts.map(({ lease }) => lease) },
    capacity: { slots: SLOTS },
    reports: attempts.flatMap(({ report }) => report ?? []),
  });
  const beating = setInterval(() => opened.write({ heartbeat: ++heartbeat }), HEARTBEAT_MS);
  const silence = setTimeout(() => opened.cancel(), SILENCE_MS);
  try {
    for await (const { tasks, receipts, revocations } of opened) {
      silence.refresh();
      tasks.forEach(run);
      for (const revocation of revocations) held.get(keyOf(revocation))?.stop.abort();
      for (const receipt of receipts) held.delete(keyOf(receipt));
    }
  } finally {
    stream = null;
    clearInterval(beating);
    clearTimeout(silence);
  }
}

const stubs = stubsOf(api.WorkerService);
for (let streamNumber = 1; ; streamNumber++) {
  try {
    await serve(stubs[(streamNumber - 1) % stubs.length], streamNumber);
  } catch (error) {
    if (!mayRepeat(error)) throw error;
  }
  await sleep(100);
}
