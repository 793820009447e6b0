// node order.js: submits a durable function, approves it with a signal, and prints its journal.

import { randomUUID } from "node:crypto";
import { api, call, stubsOf, tenant } from "./cluster.js";
import { encode } from "./durable.js";

const tasks = stubsOf(api.TaskService);
const journals = stubsOf(api.JournalService);

const id = randomUUID();
const order = { id, type: "order", payload: encode({ sides: [3, 4] }) };
let { task } = await call(tasks, "SubmitTask", { tenant, task: order });
const approval = { name: "approval", payload: encode(true), requestId: randomUUID() };
await call(journals, "SignalTask", { tenant, id, ...approval });
while (!task.finishTime) {
  ({ task } = await call(tasks, "WaitTask", { tenant, id, wait: { seconds: 3 } }));
}
if (task.state !== "STATE_SUCCEEDED") throw new Error(`task ${id}: ${task.error}`);
const { entries } = await call(journals, "ReadJournal", { tenant, id });
console.log(`${entries.map((entry) => entry.name).join(", ")}: ${task.result}`);
