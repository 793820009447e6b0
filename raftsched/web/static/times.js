// Shows times in the reader's zone, or in UTC if they choose. The node sends them in UTC.

const ownZone = new Intl.DateTimeFormat().resolvedOptions().timeZone;
export const shownZone = () => (localStorage.zone === "UTC" ? "UTC" : ownZone);

const formatIn = (timeZone, parts) => new Intl.DateTimeFormat(undefined, { timeZone, hourCycle: "h23", ...parts });

export function showTimes(page) {
  const zone = shownZone();
  const format = (parts) => formatIn(zone, parts);
  const minute = { hour: "2-digit", minute: "2-digit" };
  const second = { ...minute, second: "2-digit" };
  const day = { month: "short", day: "numeric" };
  const [dateOf, yearOf] = [format({ dateStyle: "short" }), format({ year: "numeric" })];
  const [today, thisYear, anyYear] = [second, { ...day, ...second }, { year: "numeric", ...day, ...second }].map(format);
  const now = new Date();
  for (const element of page.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const shares = (part) => part.format(time) === part.format(now);
    element.textContent = (!shares(yearOf) ? anyYear : shares(dateOf) ? today : thisYear).format(time);
    element.title = time.toISOString();
  }
  const clock = format(minute);
  for (const label of page.querySelectorAll("[data-clock]")) {
    label.textContent = clock.format(new Date(label.dataset.clock)) + (label.dataset.after ?? "");
  }
  for (const own of page.querySelectorAll("[data-zone]")) own.hidden = own.dataset.zone === zone;
}

export function offerZones(button) {
  const show = () => {
    const parts = formatIn(shownZone(), { timeZoneName: "short" }).formatToParts();
    button.textContent = parts.find((part) => part.type === "timeZoneName").value;
    document.getElementById("zone-name").textContent = shownZone();
    showTimes(document);
  };
  button.hidden = false;
  button.onclick = () => {
    localStorage.zone = localStorage.zone === "UTC" ? "" : "UTC";
    show();
  };
  show();
}
