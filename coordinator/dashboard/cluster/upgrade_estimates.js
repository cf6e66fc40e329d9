// The planner's estimates of what another node, or wired links, would gain for a deployment.

import { fetchJson } from "../api.js";
import { joinSentences } from "../format.js";
import { Component } from "../vendor/preact.js";
import { html } from "../view.js";

const MIN_REPORTED_SPEEDUP = 1.1;
const PLANNING_TIMEOUT_SECONDS = 60;

function describeExtraNodeGain({ like: nodeName, speed: speedup, context }) {
  if (speedup >= MIN_REPORTED_SPEEDUP) return `Another machine like ${nodeName} would make it about ${speedup.toFixed(1)} times as fast.`;
  if (context) return `Another machine like ${nodeName} would raise its context to ${context.toLocaleString("en")} tokens.`;
  return `Another machine like ${nodeName} would add memory for models, but would not make this one faster.`;
}

const describeWiredGain = ({ speed: speedup }) => speedup >= MIN_REPORTED_SPEEDUP && `Gigabit Ethernet between the nodes would make it about ${speedup.toFixed(1)} times as fast.`;

export class UpgradeEstimates extends Component {
  state = { gains: null };
  lastSignature = "";

  componentDidMount() {
    this.componentDidUpdate();
  }

  async componentDidUpdate() {
    const { deployment, cluster } = this.props;
    const signature = `${cluster.nodes.filter((node) => node.state === "live").map((node) => node.id)} ${cluster.links.length}`;
    if (signature === this.lastSignature) return;
    this.lastSignature = signature;
    const gains = await fetchJson(`api/deployments/${deployment.id}/gains`, {}, PLANNING_TIMEOUT_SECONDS).catch(() => null);
    if (signature === this.lastSignature) this.setState({ gains });
  }

  render(_, { gains }) {
    const text = gains && joinSentences(gains.wired && describeWiredGain(gains.wired), gains.another && describeExtraNodeGain(gains.another));
    return text && html`<p class="muted gains">${text}</p>`;
  }
}
