// Stubs made from proto/, and calls that go on at the next node.

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const files = ["task", "worker", "journal"].map((name) => `raftsched/v1/${name}_service.proto`);
const protos = loadSync(files, {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: Number, // A fencing token is below 2^53.
  enums: String,
  defaults: true,
});

export const api = grpc.loadPackageDefinition(protos).raftsched.v1;
export const tenant = process.env.RAFTSCHED_TENANT ?? "default";

const endpoints = (process.env.RAFTSCHED_ENDPOINTS ?? "127.0.0.1:7400").split(",");
const { UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, CANCELLED } = grpc.status;

export const mayRepeat = (error) =>
  [UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, CANCELLED].includes(error.code);

// gRPC would send everything to the proxy in https_proxy or http_proxy.
const options = { "grpc.enable_http_proxy": 0 };

// A service's stub for each node.
export const stubsOf = (Service) =>
  endpoints.map((endpoint) => new Service(endpoint, grpc.credentials.createInsecure(), options));

// The request must be safe to repeat.
export async function call(stubs, method, request) {
  for (let tries = 1; ; tries++) {
    const stub = stubs[0];
    try {
      return await new Promise((resolve, reject) =>
        stub[method](request, { deadline: Date.now() + 5000 }, (error, answer) =>
          error ? reject(error) : resolve(answer),
        ),
      );
    } catch (error) {
      if (!mayRepeat(error) || tries === 100) throw error;
      if (stub === stubs[0]) stubs.push(stubs.shift());
      await sleep(200);
    }
  }
}
