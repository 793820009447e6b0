// BullMQ: `node bullmq_roles.js PORT client`, or `PORT worker CONCURRENCY`.
// It speaks the protocol of raftsched/bench/roles.py and records runs as raftsched/bench/runs.py.
const fs = require("fs");
const readline = require("readline");
const { setTimeout: sleep } = require("timers/promises");
const { Queue, Worker } = require("bullmq");

const NAME = "bench";
const BATCH = 1000;
const CONCURRENT_CALLS = 1000;

const [port, role, concurrency] = process.argv.slice(2);
const connection = { host: "127.0.0.1", port: Number(port) };
const nowS = () => (performance.timeOrigin + performance.now()) / 1000;

function worker() {
  const log = fs.openSync(process.env.BENCH_RUN_LOG, "a");
  const handle = async ({ data }) => {
    fs.writeSync(log, `${data.n} ${data.due_s} ${nowS()}\n`);
  };
  process.stdin.once("data", () => {
    new Worker(NAME, handle, { connection, concurrency: Number(concurrency) });
  });
  process.stdin.on("end", () => process.exit());
  console.log("ready");
}

function job([id, data]) {
  const timestamp = Date.now();
  const delay = Math.max(0, Math.round(data.due_s * 1000) - timestamp);
  const opts = { timestamp, delay, removeOnComplete: true };
  if (id !== null) opts.jobId = id;
  return { name: NAME, data, opts };
}

async function client() {
  const queue = new Queue(NAME, { connection });
  const submitOne = (sample) => {
    const { name, data, opts } = job(sample);
    return queue.add(name, data, opts);
  };
  const modes = {
    async bulk(samples) {
      for (let start = 0; start < samples.length; start += BATCH) {
        await queue.addBulk(samples.slice(start, start + BATCH).map(job));
      }
    },
    async concurrent(samples) {
      const remaining = samples.values();
      const submitInTurn = async () => {
        for (const sample of remaining) await submitOne(sample);
      };
      await Promise.all(Array.from({ length: CONCURRENT_CALLS }, submitInTurn));
    },
    async serial(samples) {
      const calls_s = [];
      for (const sample of samples) {
        const calledS = nowS();
        await submitOne(sample);
        calls_s.push(nowS() - calledS);
      }
      return { calls_s };
    },
    async paced(samples) {
      const [calls_s, called_s] = [[], []];
      for (const sample of samples) {
        const dueMs = Math.round(sample[1].due_s * 1000);
        while (Date.now() < dueMs) await sleep(dueMs - Date.now());
        called_s.push(nowS());
        await submitOne(sample);
        calls_s.push(nowS() - called_s.at(-1));
      }
      return { calls_s, called_s };
    },
    async count() {
      return { unfinished: await queue.getJobCountByTypes("delayed", "waiting", "active") };
    },
  };

  await queue.waitUntilReady();
  console.log("ready");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { mode, samples } = JSON.parse(line);
    const [startS, startCpu] = [nowS(), process.cpuUsage()];
    const extra = await modes[mode](samples);
    const [end_s, { user, system }] = [nowS(), process.cpuUsage(startCpu)];
    const reply = { elapsed_s: end_s - startS, cpu_s: (user + system) / 1e6, end_s, ...extra };
    console.log(JSON.stringify(reply));
  }
  process.exit();
}

({ client, worker })[role]();
