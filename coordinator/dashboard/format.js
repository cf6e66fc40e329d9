// Formats numbers for display.

export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const formatMilliseconds = (ms) => `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
export const formatTokenRate = (tokensPerSecond) => `${tokensPerSecond.toFixed(tokensPerSecond < 100 ? 1 : 0)} tokens/s`;
export const formatClockTime = (unixSeconds) => new Date(unixSeconds * 1000).toTimeString().slice(0, 8);
export const joinSentences = (...parts) => parts.filter(Boolean).join(" ");
export const joinDetails = (...parts) => parts.filter(Boolean).join(" · ");

export function formatBytes(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes > 0 && bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} KiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} hours`;
}
