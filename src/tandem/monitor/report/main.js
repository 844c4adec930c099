
async function main() {
  const runs = await loadRuns();
  const title = runs.length > 3 ? `${runs.length} runs` : runs.map((run) => run.name).join(", ");
  document.querySelector("h1").textContent = title;
  document.title = `${title} · Tandem`;
  browsers.push(new Browser(HELD_OUT, runs), new Browser(TRAINING, runs));
  showSummary(runs);
  const view = showCurves(runs);
  showTimes(runs);
  showSettings(runs);
  view.draw(); // a page that is saved or printed at once has had no frame yet
  await followAddress();
}

main()
  .catch((error) => {
    Object.assign(byId("failure"), { hidden: false, textContent: `This page could not be drawn: ${error}` });
    throw error;
  })
  .finally(() => document.querySelector("main").removeAttribute("aria-busy"));
