// Sends each form of a count or a bulk change as it comes, so that nobody has to press Continue.
import { fetchPage, sleep, update } from "./live.js";

const RETRY_MS = 1000;

export async function continueJob(section) {
  const nextForm = () => section.querySelector("[data-stage=counting], [data-stage=changing]");
  for (let form = nextForm(); form; form = nextForm()) {
    form.hidden = true;
    if ("heldUp" in form.dataset) await sleep(RETRY_MS);
    try {
      const [answer, page] = await fetchPage(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
      if (answer.ok) update(section, page.getElementById(section.id));
      // The form is safe to repeat, so the browser can send it again and show why it is refused.
      else if (answer.status < 500) return form.submit();
      else throw new Error(answer.statusText);
    } catch {
      section.querySelector(".no-answer").hidden = false;
      await sleep(RETRY_MS);
    }
  }
}
