// Build and update elements. Strings always become text nodes, so users' text is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

/** Create an HTML element. Falsy children are left out. */
export function createElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

/** Create an SVG element. Falsy children are left out. */
export function createSvgElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Create the items of a description list from `[term, description, class name]` entries. */
export function createDescriptions(entries) {
  return entries.map(([term, description, className = ""]) =>
    createElement("div", { class: className }, createElement("dt", {}, term), createElement("dd", {}, description)),
  );
}

/** Give a select the `[value, text]` options. Unchanged options are kept, so that an open menu stays open. */
export function setOptions(select, options, selected) {
  const signature = JSON.stringify(options);
  if (select.optionSignature !== signature) {
    select.optionSignature = signature;
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  }
  if (select.value !== selected) {
    select.value = selected;
  }
}

/** Replace the children of `parent`. The focus moves to the new child that has the same `data-key`. */
export function replaceKeyedChildren(parent, children) {
  const hadFocus = parent.contains(document.activeElement);
  const key = document.activeElement?.dataset.key;
  parent.replaceChildren(...children);
  if (hadFocus) {
    (children.find((child) => child.dataset.key === key) ?? children[0])?.focus({ preventScroll: true });
  }
}
