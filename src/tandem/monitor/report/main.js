
async function main() {
  const runs = await loadRuns();
  const title = runs.length > 3 ? `${runs.length} runs` : runs.map((run) => run.name).join(", ");
  document.querySelector("h1").textContent = title;
  document.title = `${title} · Tandem`;
  const browser = new SampleBrowser(runs);
  showSummary(runs);
  showCurves(runs, (step) => {
    browser.showNear(step);
    byId("samples").scrollIntoView();
  });
  showTimes(runs);
  showSettings(runs);
  await browser.ready;
}

main()
  .catch((error) => {
    Object.assign(byId("failure"), { hidden: false, textContent: `This page could not be drawn: ${error}` });
    throw error;
  })
  .finally(() => document.querySelector("main").removeAttribute("aria-busy"));
