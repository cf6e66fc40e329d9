// The client for the coordinator's HTTP API. The API key is in sessionStorage, so it lasts as long as the tab.

export class ApiError extends Error {
  constructor({ message, code }, status) {
    super(message);
    Object.assign(this, { code, status });
  }
}

export const toHeaderValue = (key) => key.trim().replace(/[^ -~]/g, "?"); // a header value must be printable ASCII
export const getKey = () => sessionStorage.getItem("key") ?? "";
export const setKey = (key) => sessionStorage.setItem("key", toHeaderValue(key));

// Store the key from the link that `serve` prints. It is in the URL fragment, which a browser never sends to a server.
export function readKeyFromUrl() {
  if (!location.hash.startsWith("#key=")) return;
  setKey(new URLSearchParams(location.hash.slice(1)).get("key"));
  history.replaceState(null, "", location.pathname);
}

export async function sendRequest(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = getKey() ? { authorization: `Bearer ${getKey()}` } : {};
  const response = await fetch(path, { method, body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const fallbackError = { message: `The request failed with status ${response.status}.` };
  throw new ApiError((await response.json().catch(() => ({}))).error ?? fallbackError, response.status);
}

export const fetchJson = async (path, options = {}, timeoutSeconds = 5) => (await sendRequest(path, { ...options, signal: AbortSignal.timeout(timeoutSeconds * 1000) })).json();

export const describeError = (error) => (error instanceof ApiError ? error.message : "The coordinator did not answer.");

const STREAM_TIMEOUT_SECONDS = 30; // the coordinator sends a keep-alive at least every 10 s

// Yield the server-sent events of a streamed response. Throw on an error event, a timeout or a truncated stream.
export async function* streamEvents(path, body, signal) {
  const timeoutController = new AbortController();
  const startTimeout = () => setTimeout(() => timeoutController.abort(), STREAM_TIMEOUT_SECONDS * 1000);
  let timer = startTimeout();
  try {
    const response = await sendRequest(path, { body, signal: AbortSignal.any([signal, timeoutController.signal]) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk, partialLine = ""; !(chunk = await reader.read()).done; ) {
      clearTimeout(timer);
      timer = startTimeout();
      const lines = (partialLine + chunk.value).split("\n");
      partialLine = lines.pop();
      for (const line of lines.filter((text) => text.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const event = JSON.parse(line.slice(6));
        if (event.error) throw new ApiError(event.error);
        yield event;
      }
    }
    throw new Error("The stream ended early.");
  } finally {
    clearTimeout(timer);
  }
}
