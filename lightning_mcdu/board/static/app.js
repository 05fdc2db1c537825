// Holds the user's choices, loads what they call for, and keeps the page up to date with a live run.

import { buildUrl, createCachedFetch, fetchJson } from "./api.js";
import { bindControls, NO_FILTERS, resolveChoices, showControls } from "./controls.js";
import { getElement } from "./dom.js";
import { bindFindings, showFindings } from "./findings.js";
import { bindGrid, showGrid } from "./grid.js";
import { bindPlot, showBox, showPlot } from "./plot.js";
import { bindSample, openSample } from "./sample.js";
import { bindToolbar, findValidation, selectDataset, showDatasets, showValidations } from "./toolbar.js";

const POLL_INTERVAL_MS = 3000;

// An empty `validation` follows the latest one, and an empty `baselineSet` compares with nothing.
const state = {
  set: "",
  validation: "",
  output: "",
  baselineSet: "",
  baseline: "",
  list: "",
  change: "",
  sort: "",
  order: "",
  page: 0,
  ...NO_FILTERS,
};
const fetchOverview = createCachedFetch("overview");
const fetchSamples = createCachedFetch("samples");
let shown = {};
let isLoading = false;
let isStale = false;

/** A state in which there is nothing to show, and which is not a fault. */
class EmptyState extends Error {
  constructor(title, message) {
    super(message);
    this.title = title;
  }
}

export function startApp() {
  bindToolbar(updateState);
  bindControls(updateState);
  bindPlot(updateState);
  bindFindings();
  bindSample();
  bindGrid(updateState, (position) => openSample(shown.source, shown.page.samples, position));
  setInterval(() => {
    const isVisible = !document.hidden && window.innerWidth > 0; // the frame has no size while another tab is active
    if (isVisible && !isLoading) {
      refreshPage();
    }
  }, POLL_INTERVAL_MS);
  refreshPage();
}

function updateState(changes) {
  Object.assign(state, { page: 0 }, changes);
  showBox(state.box); // before the load, because the next change of one bound reads all four fields
  document.body.setAttribute("aria-busy", "true");
  refreshPage();
}

/** Load the page for the state. Loads never overlap: a change during one causes another after it. */
async function refreshPage() {
  isStale = true;
  if (isLoading) {
    return;
  }
  isLoading = true;
  while (isStale) {
    isStale = false;
    try {
      await loadPage();
    } catch (error) {
      showNotice(error);
    }
  }
  isLoading = false;
  document.body.setAttribute("aria-busy", "false");
}

async function loadPage() {
  const selection = await loadSelection();
  if (isStale) {
    return;
  }
  const { source, comparison, revision } = selection;
  const overview = await fetchOverview({ ...source, ...comparison, change: state.change }, revision);
  if (isStale) {
    return;
  }
  Object.assign(state, resolveChoices(state, overview));
  const { list, change, sort, order, target, pred, outcome, id, box } = state;
  const query = { ...source, ...comparison, list, change, sort, order, target, pred, outcome, id, box };
  const page = await fetchSamples({ ...query, page: state.page }, revision);
  if (isStale || page === shown.page) {
    return;
  }
  shown = { source, page };
  showFindings(overview);
  showControls(state, overview);
  showPlot(page.plot, box);
  showGrid(page, buildUrl("sheet.csv", query));
  getElement("notice").hidden = true;
  getElement("content").hidden = false;
}

/** Fill the toolbar, and return the query parameters of the chosen export and of its baseline. */
async function loadSelection() {
  const { sets } = await fetchJson("sets");
  if (isStale) {
    return null;
  }
  const dataset = selectDataset(sets, state.set);
  state.set = dataset?.key ?? "";
  if (!sets.some(({ key }) => key === state.baselineSet)) {
    state.baselineSet = "";
  }
  showDatasets(sets, dataset, state.baselineSet);
  if (!dataset) {
    throw new EmptyState(
      "No uncertainty results yet",
      "Add MCDropoutUncertaintyCallback to the Trainer. Its results appear here after the first validation, " +
        "if its export_dir is inside TensorBoard's log directory, as it is by default.",
    );
  }
  const fetchValidations = async (set) => (set ? (await fetchJson("validations", { set })).validations : []);
  const [validations, baselines] = await Promise.all([state.set, state.baselineSet].map(fetchValidations));
  if (isStale) {
    return null;
  }
  const validation = findValidation(validations, state.validation);
  const defaultBaseline = state.baselineSet === state.set ? baselines.find(({ error }) => !error)?.name : "";
  const baseline = findValidation(baselines, state.baseline || defaultBaseline);
  if (!validation?.outputs.includes(state.output)) {
    state.output = "";
  }
  showValidations(state, validations, validation, baselines, baseline);
  if (!validation) {
    throw new EmptyState("No complete validation yet", "This set's first results appear once they are written.");
  }
  return {
    source: { set: state.set, validation: validation.name, output: state.output },
    comparison: baseline ? { baseline_set: state.baselineSet, baseline: baseline.name } : {},
    revision: [validation.modified, baseline?.modified],
  };
}

function showNotice(error) {
  shown = {};
  getElement("notice-title").textContent = error.title ?? "These results cannot be shown";
  getElement("notice-text").textContent = error.message;
  getElement("notice").classList.toggle("error", !(error instanceof EmptyState));
  getElement("notice").hidden = false;
  getElement("content").hidden = true;
}
