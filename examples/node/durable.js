// The calls of a durable function, as docs/protocol.md describes them. Make them one at a time.

import { setTimeout as sleep } from "node:timers/promises";
import { api, call, mayRepeat, stubsOf, tenant } from "./cluster.js";

const STEP_TRIES = 3;
const journals = stubsOf(api.JournalService);

export const encode = (value) => Buffer.from(JSON.stringify(value ?? null));
const decode = (bytes) => (bytes.length ? JSON.parse(bytes) : null);
const keyOf = ({ kind, name, count }) => `${kind} ${count} ${name}`;
const isPending = (entry) => entry.status === "ENTRY_STATUS_PENDING";

export class Cancelled extends Error {}
export class TimedOut extends Error {}

// One attempt. Once `ending` is set, it is the attempt's report, whatever the handler catches.
export class Durable {
  ending;
  #task;
  #cancelPending;
  #entries = new Map();
  #counts = new Map();

  constructor(task, signal) {
    this.signal = signal;
    this.#task = task;
    this.#cancelPending = task.cancelPending;
  }

  async load() {
    if (this.#task.journalEntries) await this.#read(0);
  }

  // `run` is given the step's idempotency key.
  async step(name, run) {
    const { idempotencyKey, journalRewinds } = this.#task;
    const entry = await this.#entry("STEP", name, async (count, failedTries) => {
      if (!this.#entries.size) await this.#write({ begin: {} });
      try {
        const key = `${idempotencyKey} ${journalRewinds} ${count} ${name}`;
        return { step: { result: encode(await run(key)) } };
      } catch (error) {
        this.signal.throwIfAborted(); // That says nothing about the step.
        const retry = ++failedTries < STEP_TRIES && { retryAfter: { seconds: failedTries } };
        return { step: { failedTries, error: String(error), ...retry } };
      }
    });
    return resultOf(entry);
  }

  async sleep(seconds) {
    await this.#entry("SLEEP", "sleep", () => ({ sleep: { duration: durationOf(seconds) } }));
  }

  async receive(name, timeoutSeconds) {
    const receive = timeoutSeconds === undefined ? {} : { timeout: durationOf(timeoutSeconds) };
    const entry = await this.#entry("RECEIVE", name, () => ({ receive }));
    if (entry.status === "ENTRY_STATUS_TIMED_OUT") throw new TimedOut(`no signal ${name} came`);
    return resultOf(entry);
  }

  // Returns the child's entry, for `join`.
  start(type, payload) {
    const task = { type, payload: encode(payload) };
    return this.#entry("CHILD", type, () => ({ start: { task } }));
  }

  async join(children) {
    if (!children.length) return [];
    const positions = children.map((child) => child.position);
    await this.#entry("JOIN", "join", () => ({ join: { children: positions } }));
    const running = children.find((child) => child.status === "ENTRY_STATUS_STARTED");
    if (running) await this.#read(Math.min(...positions));
    return children.map((child) => resultOf(this.#entries.get(keyOf(child))));
  }

  // Returns the call's decided entry. `perform` makes its write, if the journal needs one.
  async #entry(kind, name, perform) {
    if (this.ending) throw new Error("the attempt has ended");
    this.signal.throwIfAborted();
    const count = this.#counts.get(`${kind} ${name}`) ?? 0;
    this.#counts.set(`${kind} ${name}`, count + 1);
    let entry = this.#entries.get(keyOf({ kind: `ENTRY_KIND_${kind}`, name, count }));
    if (!entry || isPending(entry)) {
      const cancelled = this.#cancelPending;
      const write =
        cancelled && kind === "STEP" ? { step: {} } : await perform(count, entry?.failedTries ?? 0);
      entry = await this.#write({ name, count, cancelled, ...write });
    }
    if (isPending(entry)) this.#end({ outcome: "OUTCOME_SUSPENDED", waitsFor: [entry.position] });
    if (entry.status === "ENTRY_STATUS_CANCELLED") {
      this.#cancelPending = false;
      throw new Cancelled("the task was cancelled");
    }
    return entry;
  }

  async #write(write) {
    const { id: taskId, fencingToken } = this.#task;
    const writes = [{ taskId, fencingToken, ...write }];
    for (;;) {
      const [{ entry, error, resultAsWritten }] = (await this.#call("WriteJournal", { writes }))
        .results;
      if (!error) {
        if (resultAsWritten) entry.result = write.step.result;
        if (entry) this.#entries.set(keyOf(entry), entry);
        return entry;
      }
      if (!mayRepeat(error) || this.signal.aborted) this.#fail(error);
      await sleep(200);
    }
  }

  async #read(fromPosition) {
    const { id, fencingToken } = this.#task;
    do {
      const page = await this.#call("ReadJournal", { id, fencingToken, fromPosition });
      for (const entry of page.entries) this.#entries.set(keyOf(entry), entry);
      fromPosition = page.nextPosition;
    } while (fromPosition);
  }

  #call(method, request) {
    return call(journals, method, { tenant, ...request }).catch((error) => this.#fail(error));
  }

  // A refusal is not in the journal, so the handler must not go on from one.
  #fail(error) {
    this.#end({ outcome: "OUTCOME_FAILED", error: error.message });
  }

  #end(report) {
    this.ending = report;
    throw new Error("the attempt has ended");
  }
}

function resultOf(entry) {
  if (entry.status !== "ENTRY_STATUS_SUCCEEDED") throw new Error(`${entry.name}: ${entry.error}`);
  return decode(entry.result);
}

const durationOf = (seconds) => ({
  seconds: Math.floor(seconds),
  nanos: Math.floor((seconds % 1) * 1e9),
});
