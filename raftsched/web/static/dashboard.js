// Keeps a page up to date, and adds the conveniences. Every page also works without it.
"use strict";

const REFRESH_MS = 3000;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const dark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

// A part that is being read or worked in must not change under the person.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.querySelector(":focus-visible, button:hover") ||
    (!selection.isCollapsed && part.contains(selection.anchorNode))
  );
}

function replace(part, fresh) {
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  part.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((box, place) => box.scrollTo(...(scrolled[place] ?? [0, 0])));
}

async function refresh() {
  const answer = await fetch(location.href, { signal: AbortSignal.timeout(4 * REFRESH_MS) });
  if (answer.status === 401) location.reload();
  if (!answer.ok) throw new Error(answer.statusText);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !fresh.isEqualNode(part) && !isInUse(part)) replace(part, fresh);
  }
}

async function keepLive(button) {
  let paused = false;
  const show = (text, tone) => Object.assign(button, { textContent: text, className: `quiet ${tone}` });
  button.hidden = false;
  button.onclick = () => ((paused = !paused) ? show("Paused", "") : show("Live", "good"));
  show("Live", "good");
  while (true) {
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
    if (paused || document.hidden || !document.querySelector("[data-live]")) continue;
    const [text, tone] = await refresh().then(() => ["Live", "good"], () => ["Out of date", "bad"]);
    if (!paused) show(text, tone);
  }
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = switchTheme;
  if (document.querySelector("[data-live]")) keepLive(document.getElementById("live"));
  const address = new URL(location);
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.dataset.ask && !confirm(form.dataset.ask)) event.preventDefault();
  else form.querySelector("button").disabled = true; // A double click must not trigger twice.
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  const search = document.querySelector("input[type=search]");
  if (search) search.focus();
  else document.querySelector("nav a[href^='/tasks']")?.click();
});
