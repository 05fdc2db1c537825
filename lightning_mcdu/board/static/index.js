// The module that TensorBoard loads into the tab's frame.

import { startApp } from "./app.js";
import { createElement } from "./dom.js";

export async function render() {
  document.documentElement.lang = "en";
  followTheme();
  const stylesheet = createElement("link", { rel: "stylesheet", href: "static/style.css" });
  const isStyled = new Promise((resolve) => stylesheet.addEventListener("load", resolve));
  document.head.append(stylesheet);
  const [page] = await Promise.all([fetch("static/page.html"), isStyled]);
  document.body.innerHTML = await page.text(); // the only markup that is ever parsed
  startApp();
}

/** Mirror the class by which TensorBoard's page marks its dark theme. */
function followTheme() {
  const hostBody = window.parent.document.body;
  const applyTheme = () => {
    document.documentElement.classList.toggle("dark", hostBody.classList.contains("dark-mode"));
  };
  new MutationObserver(applyTheme).observe(hostBody, { attributeFilter: ["class"] });
  applyTheme();
}
