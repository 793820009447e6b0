// Keeps the parts of a page that are marked `data-live` up to date, without disturbing the reader.
import { showTimes } from "./times.js";

const REFRESH_MS = 3000;
const SLOWEST_REFRESH_MS = 15000;
const SETTLE_MS = 600;

export const sleep = (ms) => new Promise((resume) => setTimeout(resume, ms));

// Makes `node` like `fresh` in place, so that the focus, a selection and a scroll position stay.
export function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else node.data = fresh.data;
    return;
  }
  if (node.matches("details")) fresh.open = node.open;
  // What is being typed into a form stays, and so does what the form was going to act on.
  if (node.matches("form") && node.querySelector("input:focus")) return;
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  updateChildren(node, fresh);
}

// A row or a form is only ever reused for the same task or action, which its `data-key` names.
function updateChildren(node, fresh) {
  const keyOf = (child) => `${child.nodeName} ${child.dataset?.key ?? child.classList?.[0] ?? ""}`;
  const unused = Map.groupBy(node.childNodes, keyOf);
  const aimedAt = [...node.children].find((child) => child.matches("tr") && child.querySelector(".actions:hover, a:hover"));
  const children = [...fresh.childNodes].map((child) => {
    const old = unused.get(keyOf(child))?.shift();
    if (old) update(old, child);
    return old ?? child;
  });
  if (aimedAt) keepInPlace(aimedAt, children);
  const wanted = new Set(children);
  for (const child of [...node.childNodes]) if (!wanted.has(child)) child.remove();
  let next = node.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

// No other row may slide under a pointer that is on a row's buttons or links, even if that row has gone.
function keepInPlace(row, children) {
  if (children.includes(row)) children.splice(children.indexOf(row), 1);
  else {
    row.classList.add("gone");
    for (const button of row.querySelectorAll("button")) button.disabled = true;
  }
  const successor = children.filter((child) => child.nodeName === "TR")[row.sectionRowIndex];
  children.splice(successor ? children.indexOf(successor) : children.length, 0, row);
}

export const actionButtons = () => [...document.querySelectorAll(".actions button")];
const placeOf = (button) => `${button.getBoundingClientRect().x} ${button.getBoundingClientRect().y}`;

// A click on a button that has only just appeared or moved was meant for what was there before.
export function ignoreClicksBriefly(button) {
  button.ariaDisabled = "true";
  setTimeout(() => (button.ariaDisabled = null), SETTLE_MS);
}

export async function fetchPage(address, options) {
  const answer = await fetch(address, { signal: AbortSignal.timeout(SLOWEST_REFRESH_MS), ...options });
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  showTimes(page);
  return [answer, page];
}

function showPage(page) {
  const places = new Map(actionButtons().map((button) => [button, placeOf(button)]));
  const focused = document.activeElement;
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  actionButtons().filter((button) => places.get(button) !== placeOf(button)).forEach(ignoreClicksBriefly);
}

export async function keepLive(button) {
  let paused = false;
  let waitMs = REFRESH_MS;
  const show = (text, tone) => Object.assign(button, { textContent: text, className: `quiet ${tone}` });
  button.hidden = false;
  button.onclick = () => ((paused = !paused) ? show("Paused", "") : show("Updating", ""));
  show("Live", "good");
  while (document.querySelector("[data-live]")) {
    await sleep(waitMs);
    waitMs = REFRESH_MS;
    if (paused) continue;
    if (document.hidden) {
      show("Updating", "");
      continue;
    }
    try {
      const startMs = performance.now();
      const [answer, page] = await fetchPage(location.href);
      if (answer.status === 401) location.reload();
      if (!answer.ok) throw new Error(answer.statusText);
      if (paused) continue;
      showPage(page);
      show("Live", "good");
      // A page that is costly for the node, such as a very large graph, is asked for less often.
      waitMs = Math.min(Math.max(REFRESH_MS, 10 * (performance.now() - startMs)), SLOWEST_REFRESH_MS);
    } catch {
      if (!paused) show("Out of date", "bad");
    }
  }
  button.hidden = true; // Nothing here changes, or the search is too costly to repeat.
}
