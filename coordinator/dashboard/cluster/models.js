// The card that lists the models.

import { joinDetails, formatTokenRate, formatBytes } from "../format.js";
import { ElidedName, splitNames } from "../names.js";
import { buildCommand, isRestricted, state } from "../state.js";
import { html, scheduleRender, createStableSorter } from "../view.js";
import { Card, CommandBox, StateBadge } from "../widgets.js";
import { postAction } from "./actions.js";
import { AddModelForm } from "./add_model.js";
import { openDialog } from "./dialog.js";
import { restoreModelProblem } from "./problems.js";
import { RemovalForm } from "./remove_model.js";

const SEARCH_THRESHOLD = 8;
const sortModels = createStableSorter((model) => model.name);
let filter = "";

function describeModel({ name, kind, queue, state: phase }) {
  const { size_bytes: bytes, quantisation, fit, alias_of: target, pinned } = state.models.get(name) ?? {};
  const fitText = fit?.fits === false ? "does not fit" : fit?.tokens_per_second && `about ${formatTokenRate(fit.tokens_per_second)}`;
  const identity = target ? `alias of ${target}` : joinDetails(bytes && formatBytes(bytes), quantisation);
  return joinDetails(queue && `${queue} waiting`, kind !== "text" && kind, identity, pinned && "pinned", phase === "unloaded" && fitText);
}

function ModelRow({ model, nameParts }) {
  const [{ name }, details] = [model, describeModel(model)];
  const verb = ["unloaded", "unavailable"].includes(model.state) ? "Load" : "Unload";
  const toggleLoaded = () => {
    restoreModelProblem(name);
    postAction(`api/models/${verb.toLowerCase()}`, { model: name, wait: false });
  };
  return html`
    <article class="model item">
      <h3 title=${name}><${ElidedName} parts=${nameParts} /></h3>
      <p class="line muted"><${StateBadge} state=${model.state} /> ${model.problem && html`<a class="warn" href="#problems" title=${model.problem} onClick=${() => restoreModelProblem(name)}>has a problem</a>${details && " · "}`}${details}</p>
      <button class="quiet" aria-label="Remove ${name}" onClick=${() => openDialog(`Remove ${name}`, RemovalForm, { selection: { models: [name] } })}>Remove</button>
      <button class="fixed" aria-label="${verb} ${name}" disabled=${model.state === "unavailable"} onClick=${toggleLoaded}>${verb}</button>
    </article>`;
}

const EmptyModelList = ({ cluster }) => isRestricted() ? html`<p>There is no model yet. Adding one needs the admin key.</p>` : html`
  <div class="stack">
    <p>There is no model yet. Add one here, put a GGUF file in ${state.modelsDirectory ? html`<code>${state.modelsDirectory}</code>` : "the models directory"}, or run this on ${cluster.coordinator.name}:</p>
    <${CommandBox} text=${buildCommand("pull", "HuggingFaceTB/SmolLM2-360M-Instruct")} />
  </div>`;

export function ModelList({ cluster }) {
  const partsByName = splitNames(cluster.models.map(({ name }) => name));
  const isSearchable = cluster.models.length > SEARCH_THRESHOLD;
  const visibleModels = sortModels(cluster.models).filter(({ name }) => !isSearchable || name.toLowerCase().includes(filter.trim().toLowerCase()));
  const updateFilter = (event) => {
    filter = event.target.value;
    scheduleRender();
  };
  return html`
    <${Card} id="models" title="Models" action=${html`<button onClick=${() => openDialog("Add a model", AddModelForm)}>Add a model</button>`}>
      ${isSearchable && html`<input type="search" aria-label="Find a model" placeholder="Find among ${cluster.models.length}" value=${filter} onInput=${updateFilter} />`}
      <div class=${isSearchable ? "long" : ""}>${visibleModels.map((model) => html`<${ModelRow} key=${model.name} model=${model} nameParts=${partsByName.get(model.name)} />`)}</div>
      ${!cluster.models.length && html`<${EmptyModelList} cluster=${cluster} />`}
    <//>`;
}
