// Posts a button's action. Its effect appears in the next cluster status.

import { describeError, fetchJson } from "../api.js";
import { refreshState } from "../state.js";
import { setActionError } from "./problems.js";

export async function postAction(path, body = {}) {
  setActionError(null);
  try {
    await fetchJson(path, { body });
  } catch (error) {
    setActionError(describeError(error));
  }
  await refreshState();
}
