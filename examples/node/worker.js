// node worker.js: a worker on the Work stream, as docs/protocol.md describes it.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { api, mayRepeat, stubsOf, tenant } from "./cluster.js";

const SLOTS = 16;
const HEARTBEAT_MS = 1000;
const SILENCE_MS = 3000;

const handlers = {
  async square({ n }, signal) {
    await sleep(200, null, { signal });
    return n * n;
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
  try {
    const result = await handlers[task.type](JSON.parse(task.payload), attempt.stop.signal);
    const encoded = Buffer.from(JSON.stringify(result ?? null));
    attempt.report = { ...lease, outcome: "OUTCOME_SUCCEEDED", result: encoded };
  } catch (error) {
    const outcome = attempt.stop.signal.aborted ? "OUTCOME_CANCELLED" : "OUTCOME_FAILED";
    attempt.report = { ...lease, outcome, error: String(error) };
  }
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
