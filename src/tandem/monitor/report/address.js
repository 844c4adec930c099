
// The address names a section and a place in it: "#samples?run=a&step=7&group=2". Each entry of the history also has
// the place in the other section, so that Back restores both.

const browsers = [];
let places = {}; // by section. One that the reader has not been to shows the latest step, also after a reload.

function address(section, place) {
  const given = Object.entries(place).filter(([, value]) => value !== undefined && value !== "");
  return `#${section}?${new URLSearchParams(given)}`;
}

// Adds an entry to the history, and shows it.
function go(target, { scroll = true, replace = false } = {}) {
  history[replace || target === location.hash ? "replaceState" : "pushState"](places, "", target);
  return followAddress({ scroll });
}

async function followAddress({ scroll }) {
  const hash = location.hash;
  const [section, query] = hash.slice(1).split("?");
  places = { ...history.state };
  if (query) places[section] = Object.fromEntries(new URLSearchParams(query));
  await Promise.all(browsers.map((browser) => browser.show(places[browser.kind.section] ?? {})));
  if (hash !== location.hash) return; // the reader has moved on
  const browser = browsers.find((browser) => browser.kind.section === section);
  if (browser) places[section] = browser.place; // with what was left to defaults
  history.replaceState(places, "", browser && address(section, browser.place));
  if (!scroll) return;
  byId(section)?.scrollIntoView();
  browser?.element.focus({ preventScroll: true });
}

// An entry without a state is one that the reader typed. For the others the browser restores the scroll position.
addEventListener("popstate", (event) => followAddress({ scroll: !event.state }));
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.getAttribute("href"), { scroll: !link.closest(".rows") });
});
