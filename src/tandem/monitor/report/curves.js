
const ZOOM = 3;
const FEWEST_STEPS = 4;
const EPISODES = [
  { metric: "episodes/turns", title: "Turns", remark: "The model's replies in an episode." },
  { metric: "tools/call_frequency", title: "Tool calls", remark: "In an episode." },
  { metric: "tools/failure_frequency", title: "Failed tool calls", remark: "Their share of all calls." },
  { metric: "episodes/fork_rate", title: "Forked episodes", remark: "Their history was rewritten." },
  { metric: "episodes/failed", title: "Failed episodes", remark: "Their agent or environment raised an error." },
];
// Curves that count trouble, with the filter that finds the samples behind them.
const FILTER_OF = [
  [/^(eval\/)?tools\/failure_frequency$/, "callfailed"],
  [/^(eval\/)?(tools|rewards\/.*)\/timeouts$/s, "timeout"],
  [/^(eval\/)?episodes\/failed$/, "broken"],
  [/^(eval\/)?(episodes|rewards\/.*)\/skipped$/s, "skipped"],
  [/^(eval\/)?completions\/clipped_ratio$/, "truncated"],
  [/^(eval\/)?frac_reward_none$/, "unscored"],
];
const filterOf = (metric) => FILTER_OF.find(([pattern]) => pattern.test(metric))?.[1];
// These are among the main curves once they have been above 0.
const RARE = { timeout: "Time-outs", skipped: "Skipped samples", unscored: "Share without a reward" };
const HEALTH = [
  {
    metric: "frac_reward_zero_std",
    title: "Groups without a signal",
    remark: "The share whose rewards are all equal. At 1 nothing is learned.",
  },
  { metric: "completions/mean_length", title: "Length", remark: "Tokens in a completion." },
  {
    metric: "completions/clipped_ratio",
    title: "Truncated",
    remark: "The share cut off at rollout.max_new_tokens.",
  },
  { metric: "entropy", title: "Entropy", remark: "For each token. Near 0 the samples are all alike." },
  { metric: "kl", title: "KL", remark: "From the starting model." },
  {
    metric: "logprob_gap/max",
    title: "Gap",
    remark: "Generator against trainer, in log-probability. 0 is bit-exact.",
    average: false,
  },
  {
    metric: "logprob_gap/probe",
    title: "Gap on the probe",
    remark: "Servers against trainer, after each weight sync.",
    average: false,
  },
  { metric: "grad_norm", title: "Gradient norm", remark: "Before clipping." },
  { metric: "loss", title: "Loss", remark: "Near 0 is normal: the advantages of a group sum to 0." },
  { metric: "step_time", title: "Step time", remark: "Seconds, generation included." },
];

// The total, and each function's part. A lone function that is the total gets no second chart.
function rewardCharts(runs, metrics, prefix, title, remark) {
  const pattern = new RegExp(`^${prefix}rewards/(.*)/mean$`, "s");
  const total = { metric: `${prefix}reward`, title, remark };
  const names = metrics.flatMap((metric) => metric.match(pattern)?.[1] ?? []);
  const parts = names.map((name) => ({
    metric: `${prefix}rewards/${name}/mean`,
    title: `${title}: ${name}`,
    remark: "Before its weight.",
  }));
  const isTotal = ({ metric }) => runs.every((run) => `${valuesOf(run, metric)}` === `${valuesOf(run, total.metric)}`);
  return parts.length === 1 && isTotal(parts[0]) ? [{ ...total, title: parts[0].title }] : [total, ...parts];
}

// What all the charts show and point at, and how the mouse, a finger and the keyboard change that.
class View {
  constructor(runs) {
    this.end = Math.max(1, ...runs.map((run) => run.lastStep));
    Object.assign(this, { charts: [], first: 0, last: this.end, step: null, run: null });
    byId("all-steps").onclick = () => this.show(0, this.end);
    byId("smooth").onchange = () => this.draw();
  }

  draw() {
    for (const chart of this.charts) chart.draw();
  }

  // Zooms to some steps.
  show(first, last) {
    const span = clamp(Math.round(last - first), Math.min(FEWEST_STEPS, this.end), this.end);
    this.first = clamp(Math.round((first + last - span) / 2), 0, this.end - span);
    this.last = this.first + span;
    byId("all-steps").hidden = span === this.end;
    this.draw();
  }

  // Zooms by a factor, around the step that was last pointed at.
  zoom(factor) {
    const inView = this.centre >= this.first && this.centre <= this.last;
    const centre = inView ? this.centre : (this.first + this.last) / 2;
    const half = (this.last - this.first) / factor / 2;
    this.show(centre - half, centre + half);
  }

  point({ step, run }) {
    Object.assign(this, { step, run, centre: step ?? this.centre });
    for (const chart of this.charts) chart.point();
  }

  add(chart) {
    this.charts.push(chart);
    const plot = chart.plot;
    let down = null; // the event that began a press
    const dragged = (event) => down && Math.abs(event.clientX - down.clientX) > SNAP;
    const range = (event) => [down, event].map((each) => chart.position(each).step).sort((a, b) => a - b);
    plot.onpointerdown = (event) => {
      if (event.button) return;
      down = event;
      plot.setPointerCapture(event.pointerId);
      this.point(chart.pick(event));
    };
    // A finger that slides reads the curve, as a mouse does by pointing.
    plot.onpointermove = (event) => {
      if (dragged(event) && event.pointerType !== "touch") chart.select(...range(event));
      this.point(chart.pick(event));
    };
    plot.onpointerup = (event) => {
      if (dragged(event) && event.pointerType !== "touch") this.show(...range(event));
      chart.select(0, 0);
      plot.onclick = dragged(event) ? null : () => go(chart.addressOf(this.run, this.step));
      down = null;
    };
    plot.onpointercancel = () => (down = null);
    chart.element.onpointerleave = (event) => event.pointerType === "touch" || this.point({ step: null, run: null });
    plot.onkeydown = (event) => {
      if (!(event.ctrlKey || event.metaKey || event.altKey) && this.press(chart, event.key)) event.preventDefault();
    };
    plot.onfocus = () => chart.readout.setAttribute("aria-live", "polite");
    plot.onblur = () => chart.readout.removeAttribute("aria-live");
    chart.zoomIn.onclick = () => this.zoom(ZOOM);
    chart.zoomOut.onclick = () => this.zoom(1 / ZOOM);
  }

  // Acts on a key, and returns whether it was one of the chart's.
  press(chart, key) {
    const count = chart.curves.length;
    const at = Math.max(0, chart.curves.findIndex(({ run }) => run === this.run));
    const { run, steps } = chart.curves[(at + ({ ArrowDown: 1, ArrowUp: count - 1 }[key] ?? 0)) % count];
    const page = Math.max(1, Math.round((nearest(steps, this.last) - nearest(steps, this.first)) / 10));
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
    const factor = { "+": ZOOM, "=": ZOOM, "-": 1 / ZOOM }[key];
    if (!(key in moves || factor || ["ArrowUp", "ArrowDown", "Enter"].includes(key))) return false;
    const step = steps[clamp(nearest(steps, this.step ?? this.last) + (moves[key] ?? 0), 0, steps.length - 1)];
    const beyond = step - clamp(step, this.first, this.last);
    this.point({ step, run });
    if (beyond) this.show(this.first + beyond, this.last + beyond);
    if (factor) this.zoom(factor);
    if (key === "Enter") go(chart.addressOf(run, step));
    return true;
  }
}

function showCurves(runs) {
  const metrics = unique(runs.flatMap((run) => [...run.series.keys()]));
  const passRates = metrics.filter((metric) => metric.startsWith("eval/pass@"));
  const hasHappened = (metric) => runs.some((run) => valuesOf(run, metric).some((value) => value > 0));
  const rare = metrics.filter((metric) => RARE[filterOf(metric)] && !metric.startsWith("eval/") && hasHappened(metric));
  const main = [
    ...rewardCharts(runs, metrics, "", "Reward", "The mean over a step's samples."),
    ...rewardCharts(runs, metrics, "eval/", "Evaluation reward", "On held-out data."),
    { metric: "teacher/kl", title: "KL to the teacher", remark: "For each sampled token. It should fall." },
    { metric: "eval/teacher/kl", title: "Evaluation KL to the teacher", remark: "On held-out data." },
    ...passRates.map((metric) => ({ metric, title: metric.replace("eval/", "Evaluation ") })),
    ...rare.map((metric) => ({ metric, title: RARE[filterOf(metric)], remark: metric })),
    ...EPISODES,
    ...HEALTH,
  ].filter(({ metric }) => metrics.includes(metric));
  const others = metrics.filter((name) => !main.some(({ metric }) => metric === name)).sort();

  const view = new View(runs);
  const add = (place) => (description) => {
    const chart = new Chart(description, runs, view);
    view.add(chart);
    byId(place).append(chart.element);
  };
  main.forEach(add("main-charts"));
  if (!metrics.length) byId("main-charts").append(note("No step has finished yet."));
  byId("more").hidden = !others.length;
  byId("more").ontoggle = () => {
    if (!byId("more").open || !others.length) return;
    others.splice(0).map((metric) => ({ metric })).forEach(add("other-charts"));
    view.draw();
  };
  return view;
}
