// The choice of run, set, output and validation, and of the baseline to compare with.

import { NO_FILTERS } from "./controls.js";
import { getElement, setOptions } from "./dom.js";
import { formatValidationName } from "./format.js";

export function bindToolbar(updateState) {
  const bindSelect = (id, getChanges) => {
    getElement(id).addEventListener("change", ({ target }) => updateState(getChanges(target.value)));
  };
  const switchDataset = (set) => ({ set, validation: "", baselineSet: "", list: "", ...NO_FILTERS });
  bindSelect("run", switchDataset);
  bindSelect("set", switchDataset);
  bindSelect("output", (output) => ({ output, ...NO_FILTERS }));
  bindSelect("validation", (validation) => ({ validation }));
  bindSelect("baseline-set", (baselineSet) => ({ baselineSet, baseline: "", list: "" }));
  bindSelect("baseline", (baseline) => ({ baseline }));
}

function selectInRun(sets, run, preferredName) {
  const candidates = sets.filter((each) => each.run === run);
  const findByName = (name) => candidates.find((each) => each.name === name);
  return findByName(preferredName) ?? findByName("val") ?? candidates[0];
}

/** Return the set with `key`, or else the validation set of the run that wrote last. */
export function selectDataset(sets, key) {
  const newest = sets.toSorted((first, second) => first.modified - second.modified).at(-1);
  return sets.find((each) => each.key === key) ?? selectInRun(sets, newest?.run);
}

/** Return the validation with `name`, or else the latest one, preferring those that can be opened. */
export function findValidation(validations, name) {
  const named = validations.find((each) => each.name === name);
  return named ?? validations.findLast(({ error }) => !error) ?? validations.at(-1);
}

/** A run's option has the key of its set that corresponds to `dataset`. */
export function showDatasets(sets, dataset, baselineKey) {
  document.querySelector(".toolbar").classList.toggle("ready", Boolean(dataset));
  if (!dataset) {
    return;
  }
  const counterparts = [...new Set(sets.map(({ run }) => run))].map((run) => selectInRun(sets, run, dataset.name));
  const runOptions = counterparts.map(({ key, run }) => [key, run]);
  const setsOfRun = sets.filter(({ run }) => run === dataset.run).map(({ key, name }) => [key, name]);
  const otherRuns = counterparts.filter(({ key, name }) => key !== dataset.key && name === dataset.name);
  const baselineOptions = [
    ["", "Nothing"],
    [dataset.key, "This run"],
    ...otherRuns.map(({ key, run }) => [key, run]),
  ];
  setOptions(getElement("run"), runOptions, dataset.key);
  setOptions(getElement("set"), setsOfRun, dataset.key);
  setOptions(getElement("baseline-set"), baselineOptions, baselineKey);
}

function listValidationOptions(validations) {
  const formatOption = ({ name, error }) => [name, formatValidationName(name) + (error ? " (unreadable)" : "")];
  return validations.toReversed().map(formatOption);
}

export function showValidations(state, validations, validation, baselines, baseline) {
  const latest = findValidation(validations, "");
  const latestOption = ["", latest ? `Latest: ${formatValidationName(latest.name)}` : "Latest"];
  const selected = validation?.name === state.validation ? state.validation : "";
  setOptions(getElement("validation"), [latestOption, ...listValidationOptions(validations)], selected);
  setOptions(getElement("baseline"), listValidationOptions(baselines), baseline?.name ?? "");
  getElement("baseline-field").hidden = !baseline;
  const outputOptions = (validation?.outputs ?? []).map((name, position) => [position ? name : "", name]);
  setOptions(getElement("output"), outputOptions, state.output);
  getElement("output-field").hidden = outputOptions.length < 2;
}
