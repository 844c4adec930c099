
async function main() {
  const runs = await loadRuns();
  const title = runs.length > 3 ? `${runs.length} runs` : runs.map((run) => run.name).join(", ");
  document.querySelector("h1").textContent = title;
  document.title = `${title} · Tandem`;
  const browser = new SampleBrowser(runs);
  showSummary(runs);
  const charts = showCurves(runs, (step) => {
    browser.showNear(step);
    byId("samples").scrollIntoView();
  });
  showTimes(runs);
  showSettings(runs);
  await browser.ready;
  for (const chart of charts) chart.draw(); // a page that is saved or printed at once has had no frame yet
}

main()
  .catch((error) => {
    Object.assign(byId("failure"), { hidden: false, textContent: `This page could not be drawn: ${error}` });
    throw error;
  })
  .finally(() => document.querySelector("main").removeAttribute("aria-busy"));
