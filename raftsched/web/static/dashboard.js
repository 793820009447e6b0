// Keeps a page up to date, and adds the conveniences. Every page also works without it.
"use strict";

const REFRESH_MS = 3000;
const SETTLE_MS = 600;
const CONFIRMATION_MS = 10000;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const dark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

// Makes `node` like `fresh` in place, so that the focus, a selection and a scroll position stay.
function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  updateChildren(node, fresh);
}

// A row or a form is only ever reused for the same task or action, which its `data-key` names.
function updateChildren(node, fresh) {
  const keyOf = (child) => `${child.nodeName} ${child.dataset?.key ?? child.classList?.[0] ?? ""}`;
  const unused = Map.groupBy(node.childNodes, keyOf);
  const aimedAt = [...node.children].find((child) => child.matches("tr") && child.querySelector(":scope > .actions:hover"));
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

// No other row may slide under a pointer that is on a row's buttons, even if that row has gone.
function keepInPlace(row, children) {
  if (children.includes(row)) children.splice(children.indexOf(row), 1);
  else {
    row.classList.add("gone");
    for (const button of row.querySelectorAll("button")) button.disabled = true;
  }
  const successor = children.filter((child) => child.nodeName === "TR")[row.sectionRowIndex];
  children.splice(successor ? children.indexOf(successor) : children.length, 0, row);
}

const actionButtons = () => [...document.querySelectorAll(".actions button")];
const placeOf = (button) => `${button.getBoundingClientRect().x} ${button.getBoundingClientRect().y}`;

// A click on a button that has only just appeared or moved was meant for what was there before.
function ignoreClicksBriefly(button) {
  button.ariaDisabled = "true";
  setTimeout(() => (button.ariaDisabled = null), SETTLE_MS);
}

async function fetchPage() {
  const answer = await fetch(location.href, { signal: AbortSignal.timeout(4 * REFRESH_MS) });
  if (answer.status === 401) location.reload();
  if (!answer.ok) throw new Error(answer.statusText);
  return new DOMParser().parseFromString(await answer.text(), "text/html");
}

function showPage(page) {
  const places = new Map(actionButtons().map((button) => [button, placeOf(button)]));
  const focused = document.activeElement;
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  actionButtons().filter((button) => places.get(button) !== placeOf(button)).forEach(ignoreClicksBriefly);
}

async function keepLive(button) {
  let paused = false;
  const show = (text, tone) => Object.assign(button, { textContent: text, className: `quiet ${tone}` });
  button.hidden = false;
  button.onclick = () => ((paused = !paused) ? show("Paused", "") : show("Updating", ""));
  show("Live", "good");
  while (document.querySelector("[data-live]")) {
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
    if (paused) continue;
    if (document.hidden) {
      show("Updating", "");
      continue;
    }
    try {
      const page = await fetchPage();
      if (paused) continue;
      showPage(page);
      show("Live", "good");
    } catch {
      if (!paused) show("Out of date", "bad");
    }
  }
  button.hidden = true; // The search has become too costly to repeat.
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = switchTheme;
  keepLive(document.getElementById("live"));
  const confirmation = document.querySelector(".confirmation");
  if (!confirmation) return;
  actionButtons().forEach(ignoreClicksBriefly);
  setTimeout(() => confirmation.remove(), CONFIRMATION_MS);
  const address = new URL(location);
  address.searchParams.delete("done");
  address.searchParams.delete("done_to");
  history.replaceState(null, "", address);
});

// The second click of a double click may reach the next page, where another row has moved up.
addEventListener("click", (event) => {
  const button = event.target.closest(".actions button");
  if (button && (event.detail > 1 || button.ariaDisabled)) event.preventDefault();
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.dataset.ask && !confirm(form.dataset.ask)) event.preventDefault();
  else actionButtons().forEach((button) => (button.ariaDisabled = "true"));
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  const search = document.querySelector("input[type=search]");
  if (search) search.focus();
  else document.querySelector("nav a[href^='/tasks']")?.click();
});
