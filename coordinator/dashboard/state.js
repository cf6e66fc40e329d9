// The latest state from the coordinator, which is polled while the page is visible.

import { fetchJson } from "./api.js";
import { scheduleRender } from "./view.js";

export const state = {
  connection: "connecting", // or "live", "locked" or "lost"
  cluster: null,
  models: new Map(), // the entries of /api/models, by name
  modelsDirectory: null,
  unusedBytes: 0, // the size of the cached files that no model uses
  joinCommand: null, // the command for a new worker, if the page has the admin key
  downloads: [],
  keys: null, // the response of /api/admin/keys, if the page has the admin key
  requests: null, // the response of /api/requests, while the cluster page is shown
};

export const isAdmin = () => state.joinCommand !== null;
export const isChatShown = () => location.hash === "#chat";

// Return whether the page has only an API key. The coordinator then hides its account, its log and other keys' requests.
export const isRestricted = () => !state.cluster.coordinator.commands.account;

const DETAILS_INTERVAL_SECONDS = 20;
const KEYS_INTERVAL_SECONDS = 5; // there can be thousands of keys
const LISTING_TIMEOUT_SECONDS = 120;
let pendingListing = null;
let lastDetails = { signature: "", time: 0 };
let keysFetchedAt = 0;
let fetchQueue = Promise.resolve();

// Fetch /api/models. No caller awaits this, because slow fit estimates must not make a busy coordinator appear lost.
async function fetchModels() {
  if (pendingListing) return void (pendingListing.isOutdated = true);
  pendingListing = {};
  const response = await fetchJson("api/models", {}, LISTING_TIMEOUT_SECONDS).catch(() => null);
  if (response) Object.assign(state, { models: new Map(response.models.map((model) => [model.name, model])), modelsDirectory: response.folder, unusedBytes: response.unused_bytes });
  const { isOutdated } = pendingListing;
  pendingListing = null;
  scheduleRender();
  if (isOutdated) fetchModels();
}

// Fetch the join command and the model listing if the cluster has changed or they are stale.
// They seldom change, and cost more to fetch than the status.
async function fetchDetails({ coordinator, nodes, models }) {
  const signature = JSON.stringify([coordinator.run_id, nodes.map((node) => [node.id, node.state]), models.map((model) => [model.name, model.kind])]);
  if (signature === lastDetails.signature && Date.now() - lastDetails.time < DETAILS_INTERVAL_SECONDS * 1000) return;
  const join = await fetchJson("api/join");
  lastDetails = { signature, time: Date.now() };
  state.joinCommand = join.complete ? join.command : null;
  fetchModels();
}

// Return the response of an admin route, or null without the admin key, which may have changed since the last poll.
async function fetchAdminJson(path) {
  try {
    return isAdmin() ? await fetchJson(`api/admin/${path}`) : null;
  } catch (error) {
    if (error.status === 403) return null;
    throw error;
  }
}

const fetchDownloads = async () => (await fetchAdminJson("downloads"))?.downloads ?? [];

// Return the keys. The previous response is reused while it is recent, or while no card shows it.
async function fetchKeys() {
  if (isAdmin() && (isChatShown() || Date.now() - keysFetchedAt < KEYS_INTERVAL_SECONDS * 1000)) return state.keys;
  const keys = await fetchAdminJson("keys");
  keysFetchedAt = keys ? Date.now() : 0;
  return keys;
}

// Listing the requests makes the coordinator query the engines, so the chat page does not do it.
const fetchRequests = () => (isChatShown() ? null : fetchJson("api/requests"));

async function fetchClusterStatus() {
  try {
    let downloads = await fetchDownloads(); // before the status, which then has the models of every finished download
    const wasAdmin = isAdmin();
    const [cluster, requests] = await Promise.all([fetchJson("api/cluster"), fetchRequests()]);
    await fetchDetails(cluster);
    if (isAdmin() !== wasAdmin) downloads = await fetchDownloads();
    Object.assign(state, { cluster, downloads, requests, keys: await fetchKeys(), connection: "live" });
  } catch (error) {
    state.connection = error.status === 401 ? "locked" : "lost";
    lastDetails.signature = "";
  }
  scheduleRender();
}

// Fetch all state again. Fetches are serialized, so that an old response never replaces a newer one.
export function refreshState() {
  return (fetchQueue = fetchQueue.then(() => {
    lastDetails.signature = "";
    keysFetchedAt = 0;
    return fetchClusterStatus();
  }));
}

export async function pollState() {
  for (;;) {
    if (!document.hidden) await (fetchQueue = fetchQueue.then(fetchClusterStatus));
    const isLarge = state.cluster?.nodes.length > 12; // building a large status delays the coordinator's token streams
    await new Promise((resolve) => setTimeout(resolve, isLarge ? 3000 : 1000));
  }
}

const quoteForShell = (argument) => (/^[\w./:@%+=][\w./:@%+=-]*$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`);

// Return a shell command that reaches this coordinator from any terminal on its machine.
export function buildCommand(...args) {
  const { program, options } = state.cluster.coordinator.commands;
  return [program, ...args.map(quoteForShell), options].filter(Boolean).join(" ");
}
