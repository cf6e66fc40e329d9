// The entry point: a header with the cluster's health, above either the cluster page or the chat page.

import { readKeyFromUrl } from "./api.js";
import { ChatPage } from "./chat/page.js";
import { summarizeHealth } from "./cluster/problems.js";
import { ClusterPage } from "./cluster/page.js";
import { LockedPage } from "./key_form.js";
import { isChatShown, pollState, refreshState, state } from "./state.js";
import { html, mountPage, scheduleRender } from "./view.js";

const STATUS_BY_CONNECTION = { connecting: ["", "Connecting"], locked: ["warn", "Locked"], lost: ["bad", "Coordinator lost"] };

function App() {
  const { connection, cluster } = state;
  const [tone, text] = STATUS_BY_CONNECTION[connection] ?? summarizeHealth(cluster);
  const isChat = isChatShown();
  const Page = connection === "locked" ? LockedPage : cluster && (isChat ? ChatPage : ClusterPage);
  return html`
    <header>
      <h1><img src="static/icon.svg" alt="" width="26" height="26" /><span>localai-cluster</span></h1>
      <a id="health" role="status" class="pill ${tone}" href="#problems" title=${text}>${text}</a>
      <nav>
        <a href="#" aria-current=${!isChat && "page"}>Cluster</a>
        <a href="#chat" aria-current=${isChat && "page"}>Chat</a>
        <a class="wide" href="docs">API</a>
      </nav>
    </header>
    ${Page && html`<${Page} cluster=${cluster} isStale=${connection === "lost"} />`}
    ${connection === "lost" && !isChat && html`
      <p class="banner" role="alert">The coordinator does not answer, so what you see is out of date. This page catches up when it is back.</p>`}`;
}

addEventListener("hashchange", () => {
  readKeyFromUrl();
  scheduleRender();
  refreshState();
});
readKeyFromUrl();
mountPage(App);
pollState();
