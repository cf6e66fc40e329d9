// The form that previews a removal with a dry run, and then does it. `selection` is the request's `models` or `unused`.

import { fetchJson, describeError } from "../api.js";
import { formatBytes } from "../format.js";
import { refreshState } from "../state.js";
import { Component } from "../vendor/preact.js";
import { html } from "../view.js";
import { closeDialog } from "./dialog.js";

const UNLOAD_TIMEOUT_SECONDS = 3600; // the model's running requests finish first

export class RemovalForm extends Component {
  state = { plan: null, error: null, isRemoving: false };

  postRemoval(isDryRun) {
    const body = { ...this.props.selection, dry_run: isDryRun };
    return fetchJson("api/admin/models/remove", { body }, UNLOAD_TIMEOUT_SECONDS).catch((error) => this.setState({ error: describeError(error) }));
  }

  async componentDidMount() {
    this.setState({ plan: await this.postRemoval(true) });
  }

  removeModel = async () => {
    this.setState({ isRemoving: true, error: null });
    if (await this.postRemoval(false)) closeDialog();
    this.setState({ isRemoving: false });
    refreshState();
  };

  render(_, { plan, error, isRemoving }) {
    return html`
      ${plan && html`
        <p>This ${plan.models.length > 0 && `removes ${plan.models.join(", ")} and `}frees ${formatBytes(plan.freed_bytes)}. It deletes:</p>
        <ul class="files">${plan.deleted.map((path) => html`<li><code>${path}</code></li>`)}</ul>
        ${plan.kept.map(({ path, reason }) => html`<p class="muted"><code>${path}</code> stays: ${reason}</p>`)}
        <div class="row"><button class="danger push" disabled=${isRemoving} onClick=${this.removeModel}>${isRemoving ? "Removing…" : "Delete"}</button></div>`}
      ${error && html`<p class="problem" role="alert">${error}</p>`}`;
  }
}
