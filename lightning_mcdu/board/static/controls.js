// The tabs of the lists, the sort order and the filters.

import { createElement, getElement, replaceKeyedChildren, setOptions } from "./dom.js";
import { formatCount, formatSampleCount, formatScoreName } from "./format.js";

export const NO_FILTERS = { target: "", pred: "", outcome: "", id: "", box: "" };

const SELECT_IDS = ["change", "sort", "order", "target", "pred", "outcome"];
const OUTCOME_OPTIONS = [
  ["right", "Right"],
  ["wrong", "Wrong"],
];

export function bindControls(updateState) {
  for (const id of SELECT_IDS) {
    getElement(id).addEventListener("change", ({ target }) => updateState({ [id]: target.value }));
  }
  getElement("id").addEventListener("input", ({ target }) => updateState({ id: target.value }));
  getElement("clear").addEventListener("click", () => {
    updateState(NO_FILTERS);
    getElement("sort").focus(); // this button is about to be hidden
  });
  for (const id of ["lists", "changes"]) {
    getElement(id).addEventListener("click", ({ target }) => {
      const list = target.closest("button")?.dataset.key;
      if (list) {
        updateState({ list, sort: "", order: "" });
      }
    });
  }
}

/** Return the state's choices, with a default for each that this export does not offer. */
export function resolveChoices(state, overview) {
  const keys = [...(overview.comparison?.lists ?? []), ...overview.lists].map(({ key }) => key);
  return {
    list: keys.includes(state.list) ? state.list : keys[0],
    sort: overview.scores.includes(state.sort) ? state.sort : "",
  };
}

function showTabs(id, lists, selectedKey) {
  const createTab = ({ key, title, count }) => {
    const badge = count !== undefined && createElement("b", {}, ` ${formatCount(count)}`);
    return createElement("button", { "data-key": key, "aria-pressed": key === selectedKey }, title, badge);
  };
  replaceKeyedChildren(getElement(id), lists.map(createTab));
}

/** A filter without options is hidden, unless it is in use. */
function showFilter(id, options, selected) {
  const isOffered = selected === "" || options.some(([value]) => String(value) === selected);
  const absentOption = isOffered ? [] : [[selected, `${selected} (none here)`]];
  setOptions(getElement(id), [["", "Any"], ...options, ...absentOption], selected);
  getElement(id).parentElement.hidden = !options.length && selected === "";
}

function listScoreOptions(names) {
  return names.map((name) => [name, formatScoreName(name)]);
}

export function showControls(state, overview) {
  const { comparison } = overview;
  showTabs("lists", overview.lists, state.list);
  getElement("comparison").hidden = !comparison;
  getElement("matched").textContent = comparison ? `${formatSampleCount(comparison.matched_count)} in both` : "";
  if (comparison) {
    showTabs("changes", comparison.lists, state.list);
    const change = comparison.scores.includes(state.change) ? state.change : comparison.scores[0];
    setOptions(getElement("change"), listScoreOptions(comparison.scores), change);
  }
  setOptions(getElement("sort"), [["", "This list's ranking"], ...listScoreOptions(overview.scores)], state.sort);
  const [forward, reverse] = state.sort ? ["Highest first", "Lowest first"] : ["From the top", "From the end"];
  const orderOptions = [
    ["", forward],
    ["ascending", reverse],
  ];
  setOptions(getElement("order"), orderOptions, state.order);
  showFilter("target", overview.targets, state.target);
  showFilter("pred", overview.predictions, state.pred);
  showFilter("outcome", overview.has_outcomes ? OUTCOME_OPTIONS : [], state.outcome);
  if (getElement("id").value !== state.id) {
    getElement("id").value = state.id;
  }
  getElement("clear").hidden = Object.keys(NO_FILTERS).every((name) => state[name] === "");
  const list = [...(comparison?.lists ?? []), ...overview.lists].find(({ key }) => key === state.list);
  getElement("description").textContent = state.sort || state.order ? "" : list.description;
}
