// The page's one queue of writes. They reach the server one at a time, in the order of the user's actions.

import { getJson, requestJson } from "./api.js";
import { createRandomId } from "./text.js";

const JOB_POLL_INTERVAL_MS = 300;
let queueTail = Promise.resolve();
let pendingTaskCount = 0;

addEventListener("beforeunload", (event) => pendingTaskCount > 0 && event.preventDefault());

/** Runs `task` after all earlier tasks have settled, and resolves to its result. It must not await a later task. */
export function enqueueTask(task) {
  pendingTaskCount++;
  const result = queueTail.then(task).finally(() => pendingTaskCount--);
  queueTail = result.catch(() => {});
  return result;
}

/** Sends a write from within a task. Without a response it is sent once more, and the key prevents a second effect. */
export async function sendWrite(method, path, body, idempotencyKey = createRandomId()) {
  const sendRequest = () => requestJson(method, path, body, undefined, idempotencyKey);
  return sendRequest().catch((error) => (error.status ? Promise.reject(error) : sendRequest()));
}

export const enqueueWrite = (method, path, body) => enqueueTask(() => sendWrite(method, path, body));

/** Starts a job with a POST request, and resolves to its result. `onProgress` receives its status while it runs. */
export async function runJob(path, body, onProgress = () => {}) {
  let job = await enqueueWrite("POST", `${path}${path.includes("?") ? "&" : "?"}wait=false`, body);
  while (job.state === "running") {
    onProgress(job);
    await new Promise((resolve) => setTimeout(resolve, JOB_POLL_INTERVAL_MS));
    job = await getJson(`jobs/${job.id}`);
  }
  if (job.state !== "done") throw new Error(job.error?.message ?? "Cancelled. Nothing changed.");
  return job.result;
}
