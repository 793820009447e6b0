// Adds the conveniences to a page. Every page can also be read and used without scripts.
import { continueJob } from "./bulk.js";
import { enableGraph } from "./graph.js";
import { actionButtons, ignoreClicksBriefly, keepLive } from "./live.js";
import { offerZones, shownZone } from "./times.js";

const CONFIRMATION_MS = 10000;
const TIME_FILTER = /_(since|until)$/;

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

function showBriefly(confirmation) {
  actionButtons().forEach(ignoreClicksBriefly);
  setTimeout(() => confirmation.remove(), CONFIRMATION_MS);
  const address = new URL(location);
  address.searchParams.delete("done");
  address.searchParams.delete("done_to");
  history.replaceState(null, "", address);
}

// The second click of a double click may reach the next page, where another row has moved up.
addEventListener("click", (event) => {
  const button = event.target.closest(".actions button, #bulk button");
  if (button && (event.detail > 1 || button.ariaDisabled)) event.preventDefault();
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.dataset.ask && !confirm(form.dataset.ask)) event.preventDefault();
  else actionButtons().forEach((button) => (button.ariaDisabled = "true"));
});

// A search's address has only the filters that are set, so that it is short enough to share.
addEventListener("formdata", ({ target: form, formData: fields }) => {
  if (form.role !== "search") return;
  const times = [...fields].filter(([name, value]) => TIME_FILTER.test(name) && value);
  // A time without a zone is in the one that the page shows. Times from a link keep the link's.
  const isRetyped = times.some(([name]) => form.elements[name].value !== form.elements[name].defaultValue);
  if (isRetyped || !times.length) fields.set("zone", times.length ? shownZone() : "");
  for (const [name, value] of [...fields]) if (!value) fields.delete(name);
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  const search = document.querySelector("input[type=search]");
  if (search) search.focus();
  else document.querySelector("nav a[href^='/tasks']")?.click();
});

const ifPresent = (selector, start) => document.querySelectorAll(selector).forEach((each) => start(each));
document.getElementById("theme").onclick = switchTheme;
ifPresent("#zone", offerZones);
ifPresent("#live", keepLive);
ifPresent("main:has(#children, #steps)", enableGraph);
ifPresent("#bulk", continueJob);
ifPresent(".confirmation", showBriefly);
ifPresent("nav [aria-current]", (link) => (link.parentNode.scrollLeft = link.offsetLeft - link.parentNode.clientWidth / 2));
// The browser withholds the cookie when a link on another site leads here, as one in a chat does.
// Asking again from this page sends it, so a reader who is signed in need not sign in again.
ifPresent("[data-ask-again]", (section) => location.replace(section.dataset.askAgain));
