
const COLOURS = 8; // in page.css; further runs get hues a golden angle apart, and other lines
const LINES = ["solid", "dashed", "dotted"];
const blocks = new Map(byId("blocks").textContent.trim().split("\n").map((line) => line.split(" ")));

async function inflate(name) {
  const packed = atob(blocks.get(name));
  const bytes = new Uint8Array(packed.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = packed.charCodeAt(index);
  const { writable, readable } = new DecompressionStream("deflate");
  const [writer, reader, decoder] = [writable.getWriter(), readable.getReader(), new TextDecoder()];
  writer.write(bytes);
  writer.close();
  let text = "";
  for (let part; !(part = await reader.read()).done; ) text += decoder.decode(part.value, { stream: true });
  return JSON.parse(text);
}

// Adds `series`, a map from a metric's name to its steps and values, and the look of the run's curves.
async function loadRun(run, index) {
  const series = new Map();
  for (const columns of await Promise.all(run.metrics.map(inflate))) {
    for (const [name, [steps, values]] of Object.entries(columns)) {
      if (!series.has(name)) series.set(name, { steps: [], values: [] });
      series.get(name).steps.push(...steps);
      series.get(name).values.push(...values);
    }
  }
  const lastStep = Math.max(0, ...[...series.values()].map(({ steps }) => steps.at(-1)));
  const colour = index < COLOURS ? `var(--run-${index})` : `oklch(var(--lightness) 0.15 ${(index * 137.5) % 360})`;
  return { ...run, series, lastStep, colour, line: LINES[Math.floor(index / COLOURS) % LINES.length] };
}

// The last step up to which two runs have the same training curves. 0 if they differ from the start.
function lastCommonStep(run, other) {
  const ends = ["reward", "loss", "grad_norm", "entropy"].flatMap((metric) => {
    const [ours, theirs] = [run, other].map((each) => each.series.get(metric));
    if (!ours || !theirs) return [];
    const differs = (step, index) => step !== theirs.steps[index] || ours.values[index] !== theirs.values[index];
    const first = ours.steps.findIndex(differs);
    return [first < 0 ? ours.steps.at(-1) : (ours.steps[first - 1] ?? 0)];
  });
  return ends.length ? Math.min(...ends) : 0;
}

// Also gives a run its `parting`: of the runs before it, the one that it follows longest, and up to which step.
async function loadRuns() {
  const runs = await Promise.all(JSON.parse(byId("index").textContent).map(loadRun));
  runs.forEach((run, index) => {
    const common = runs.slice(0, index).map((other) => ({ other, step: lastCommonStep(run, other) }));
    run.parting = common.filter(({ step }) => step).sort((a, b) => b.step - a.step)[0];
  });
  return runs;
}

const valuesOf = (run, name) => run.series.get(name)?.values ?? [];
