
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
  const total = { metric: `${prefix}reward`, title, remark, average: !prefix };
  const names = metrics.flatMap((metric) => metric.match(pattern)?.[1] ?? []);
  const parts = names.map((name) => ({
    metric: `${prefix}rewards/${name}/mean`,
    title: `${title}: ${name}`,
    remark: "Before its weight.",
    average: !prefix,
  }));
  const isTotal = ({ metric }) => runs.every((run) => `${valuesOf(run, metric)}` === `${valuesOf(run, total.metric)}`);
  return parts.length === 1 && isTotal(parts[0]) ? [{ ...total, title: parts[0].title }] : [total, ...parts];
}

function showCurves(runs, onPick) {
  const metrics = unique(runs.flatMap((run) => [...run.series.keys()]));
  const passRates = metrics.filter((metric) => metric.startsWith("eval/pass@"));
  const main = [
    ...rewardCharts(runs, metrics, "", "Reward", "The mean over a step's samples."),
    ...rewardCharts(runs, metrics, "eval/", "Evaluation reward", "On held-out data."),
    ...passRates.map((metric) => ({ metric, title: metric.replace("eval/", "Evaluation "), average: false })),
    ...HEALTH,
  ].filter(({ metric }) => metrics.includes(metric));
  const others = metrics.filter((name) => !main.some(({ metric }) => metric === name)).sort();

  const charts = [];
  const add = (place) => (description) => {
    const chart = new Chart(description, runs);
    chart.plot.onpointermove = (event) => {
      const step = chart.stepAt(event);
      for (const each of charts) each.point(step);
    };
    chart.plot.onpointerleave = () => charts.forEach((each) => each.point(null));
    chart.plot.onclick = (event) => onPick(chart.stepAt(event));
    byId(place).append(chart.element);
    charts.push(chart);
  };
  main.forEach(add("main-charts"));
  if (!metrics.length) byId("main-charts").append(note("No step has finished yet."));
  byId("more").hidden = !others.length;
  const addOthers = () => others.map((metric) => ({ metric })).forEach(add("other-charts"));
  byId("more").addEventListener("toggle", addOthers, { once: true });
  byId("smooth").onchange = () => charts.forEach((chart) => chart.draw());
  return charts;
}
