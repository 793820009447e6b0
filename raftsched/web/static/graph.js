// Zooms and pans a workflow's graph. Panning is the browser's own scrolling, so touch and the
// arrow keys need nothing here, and a live update leaves the view as it is.

const [LEAST_ZOOM, MOST_ZOOM, ZOOM_STEP] = [0.02, 2, 1.4];
const READABLE_ZOOM = 0.7;
const DRAG_PIXELS = 4;

let zoom = 1;
const viewport = () => document.getElementById("graph");

// Keeps the point at (x, y) of the window still. By default that is the viewport's middle.
function zoomTo(wanted, x, y) {
  const view = viewport();
  const [frame, before] = [view, view.firstElementChild].map((each) => each.getBoundingClientRect());
  x ??= frame.x + frame.width / 2;
  y ??= frame.y + frame.height / 2;
  zoom = Math.min(Math.max(wanted, LEAST_ZOOM), MOST_ZOOM);
  // These are set on the root, which live updates do not touch.
  document.documentElement.style.setProperty("--zoom", zoom);
  document.documentElement.style.setProperty("--graph-height", `${view.firstElementChild.getAttribute("height")}px`);
  const after = view.firstElementChild.getBoundingClientRect();
  view.scrollBy(
    after.x + ((x - before.x) * after.width) / before.width - x,
    after.y + ((y - before.y) * after.height) / before.height - y,
  );
}

function zoomToFit() {
  const view = viewport();
  const size = (name) => view.firstElementChild.getAttribute(name);
  return Math.min(view.clientWidth / size("width"), view.clientHeight / size("height"), 1);
}

function goToFocus() {
  const view = viewport();
  zoomTo(zoomToFit() >= READABLE_ZOOM ? zoomToFit() : 1);
  const step = view.querySelector(".step.focus") ?? view.querySelector(".step");
  if (!step) return;
  const [frame, box] = [view, step].map((each) => each.getBoundingClientRect());
  view.scrollBy(box.x - frame.x - (frame.width - box.width) / 2, box.y - frame.y - (frame.height - box.height) / 2);
}

const commands = {
  in: () => zoomTo(zoom * ZOOM_STEP),
  out: () => zoomTo(zoom / ZOOM_STEP),
  fit: () => zoomTo(zoomToFit()),
  focus: goToFocus,
};
const keys = { "+": commands.in, "=": commands.in, "-": commands.out, 0: commands.fit };

function drag(start) {
  if (start.pointerType !== "mouse" || start.button || !start.target.closest("#graph")) return;
  const view = viewport();
  if (start.target === view && (start.offsetX >= view.clientWidth || start.offsetY >= view.clientHeight)) return; // a scroll bar
  const [left, top, dragging] = [view.scrollLeft, view.scrollTop, new AbortController()];
  const move = ({ x, y }) => {
    // With the pointer captured, the click that ends a drag does not open the step under it.
    if (Math.hypot(x - start.x, y - start.y) > DRAG_PIXELS) view.setPointerCapture(start.pointerId);
    view.scrollTo(left + start.x - x, top + start.y - y);
  };
  addEventListener("pointermove", move, { signal: dragging.signal });
  addEventListener("pointerup", () => dragging.abort(), { signal: dragging.signal });
}

// The listeners are on the page's `main`, because a live update may be what brings the graph.
export function enableGraph(main) {
  main.addEventListener("click", (event) => commands[event.target.dataset.zoom]?.());
  main.addEventListener("pointerdown", drag);
  main.addEventListener("dragstart", (event) => viewport()?.contains(event.target) && event.preventDefault());
  main.addEventListener("keydown", (event) => {
    if (event.target.closest("#graph") && !(event.ctrlKey || event.metaKey)) keys[event.key]?.();
  });
  // A pinch on a touchpad arrives as the wheel with Ctrl. The wheel alone scrolls.
  const wheel = (event) => {
    if (!(event.ctrlKey || event.metaKey) || !event.target.closest("#graph")) return;
    event.preventDefault();
    zoomTo(zoom * ZOOM_STEP ** Math.min(Math.max(-event.deltaY / 50, -1), 1), event.x, event.y);
  };
  main.addEventListener("wheel", wheel, { passive: false });
  if (viewport()) goToFocus();
}
