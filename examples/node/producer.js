// node producer.js [COUNT]: submits tasks over five seconds, and adds up their results.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { api, call, stubsOf, tenant } from "./cluster.js";

const count = Number(process.argv[2] ?? 10);
const tasks = stubsOf(api.TaskService);

async function square(n) {
  await sleep((5000 * n) / count);
  const id = randomUUID(); // Chosen here, so that a repeated call makes no second task.
  const payload = Buffer.from(JSON.stringify({ n }));
  let { task } = await call(tasks, "SubmitTask", { tenant, task: { id, type: "square", payload } });
  while (!task.finishTime) {
    ({ task } = await call(tasks, "WaitTask", { tenant, id, wait: { seconds: 3 } }));
  }
  if (task.state !== "STATE_SUCCEEDED") throw new Error(`task ${id}: ${task.error}`);
  return JSON.parse(task.result);
}

const squares = await Promise.all(Array.from({ length: count }, (_, n) => square(n + 1)));
console.log(`${count} squares add up to ${squares.reduce((sum, each) => sum + each, 0)}`);
