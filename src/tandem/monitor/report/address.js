
// The address names a section and a place in it: "#samples?run=a&step=7&group=2". Each entry of the history also has
// the place in the other section and what the reader was looking at, so that Back and reload restore all of it.

const browsers = [];
const sections = [...document.querySelectorAll("section")];
const folds = [...document.querySelectorAll("details")];
let places = {}; // by section. One that the reader has not been to shows the latest step, also after a reload.
let isArriving = true; // the page does not show the present entry yet

function address(section, place) {
  const given = Object.entries(place).filter(([, value]) => value !== undefined && value !== "");
  return `#${section}?${new URLSearchParams(given)}`;
}

const pathTo = (node) =>
  node === document.body ? [] : [...pathTo(node.parentElement), [...node.parentElement.children].indexOf(node)];

// Notes the reader's view in the present entry. It is measured from a section, since those above may change in height.
function rememberView() {
  if (isArriving) return;
  const anchor = sections.findLast((each) => each.getBoundingClientRect().top < innerHeight / 2) ?? sections[0];
  const view = {
    section: anchor.id,
    top: anchor.getBoundingClientRect().top,
    open: folds.map((fold) => fold.open),
    focus: pathTo(document.activeElement ?? document.body),
  };
  history.replaceState({ places, view }, "");
}

function restoreView({ section, top, open, focus }) {
  folds.forEach((fold, index) => (fold.open = open[index]));
  byId("more").ontoggle(); // the event itself would come too late
  scrollBy(0, byId(section).getBoundingClientRect().top - top);
  const focused = focus.length && focus.reduce((node, index) => node?.children[index], document.body);
  (focused || byId(section)).focus({ preventScroll: true });
}

// Adds an entry to the history, and shows it. With `stay` the reader is already in its section, and keeps the focus.
function go(target, { stay = false, replace = false } = {}) {
  rememberView();
  history[replace || target === location.hash ? "replaceState" : "pushState"]({ places }, "", target);
  return followAddress({ stay });
}

async function followAddress({ stay = false } = {}) {
  const hash = location.hash;
  const [section, query] = hash.slice(1).split("?");
  const view = history.state?.view;
  isArriving = true;
  places = { ...history.state?.places };
  if (query) places[section] = Object.fromEntries(new URLSearchParams(query));
  await Promise.all(browsers.map((browser) => browser.show(places[browser.kind.section] ?? {})));
  if (hash !== location.hash) return; // the reader has moved on
  const browser = browsers.find((browser) => browser.kind.section === section);
  if (browser) places[section] = browser.place; // with what was left to defaults
  if (view) restoreView(view);
  else if (stay) browser.revealGroup();
  else {
    byId(section)?.scrollIntoView();
    byId(section)?.focus({ preventScroll: true });
  }
  history.replaceState({ places }, "", browser && address(section, browser.place));
  isArriving = false;
  rememberView();
}

history.scrollRestoration = "manual";
addEventListener("scrollend", rememberView);
addEventListener("toggle", rememberView, { capture: true });
addEventListener("popstate", () => followAddress());
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.getAttribute("href"), { stay: Boolean(link.closest(".rows")) });
});
