
const PHASES = [
  ["time/generate", "Generation"],
  ["time/reward", "Rewards"],
  ["time/reference", "Reference"],
  ["time/update", "Update"],
  ["time/publish", "Weight sync"],
];
const WAITS = [
  ["time/trainer_idle", "Trainer idle"],
  ["time/generator_idle", "Generator idle"],
];

function showSummary(runs) {
  // Training rewards are noisy, so each end is the mean over a tenth of the run.
  const change = (values, count) =>
    values.length > 1
      ? `${number(mean(values.slice(0, count)))} → ${number(mean(values.slice(-count)))}`
      : number(values[0]);
  const rows = runs.map((run) => {
    const rewards = valuesOf(run, "reward");
    const gaps = ["logprob_gap/max", "logprob_gap/probe"].flatMap((metric) => valuesOf(run, metric));
    const [model, planned] = [`${run.settings["model.name"] ?? "unknown"}`, run.settings["run.steps"]];
    return [
      label(run),
      html("span", { title: model }, model.split("/").slice(-2).join("/")),
      planned ? `${run.lastStep} of ${planned}` : run.lastStep,
      change(rewards, Math.ceil(rewards.length / 10)),
      change(valuesOf(run, "eval/reward"), 1),
      gaps.length ? number(gaps.reduce((largest, gap) => Math.max(largest, gap))) : "not measured",
      duration(sum(valuesOf(run, "step_time"))),
    ];
  });
  const headings = ["Run", "Model", "Steps", "Reward, first and last tenth", "Evaluation", "Largest gap", "Time"];
  byId("summary").append(table(headings, rows));
}

function timeCard(run) {
  const total = (metric) => sum(valuesOf(run, metric));
  const [whole, steps] = [total("step_time"), valuesOf(run, "step_time").length];
  const measured = (kinds) =>
    kinds.filter(([metric]) => run.series.has(metric)).map(([key, name]) => [name, total(key)]);
  const row = ([name, seconds], colour) => {
    const share = `${Math.round((100 * seconds) / whole)}%`;
    const bar = html("div", { class: "bar", style: `color: ${colour}; width: min(100%, ${share})` });
    return [name, duration(seconds / steps), share, bar];
  };
  const [phases, overlaps] = [measured(PHASES), run.settings["rollout.max_lag"] > 0];
  if (!overlaps) phases.push(["Other", Math.max(0, whole - sum(phases.map(([, seconds]) => seconds)))]);
  const rows = [
    ...phases.map((phase) => row(phase, run.colour)),
    ...measured(WAITS).map((wait) => row(wait, "var(--rule)")),
  ];
  const evaluating = total("eval/time/generate") + total("eval/time/reward");
  const remarks = [
    `${duration(whole / steps)} a step.`,
    overlaps ? "Generation, rewards and reference overlap the update, so the shares add up to more than 100%." : "",
    measured(WAITS).length ? "One side is idle while it waits for the other." : "",
    evaluating ? `Evaluations took another ${duration(evaluating)} in all.` : "",
  ];
  const heading = html("h3", {}, label(run));
  return html("div", { class: "card" }, heading, table(["", "A step", "Share", ""], rows), note(remarks.join(" ")));
}

function showTimes(runs) {
  const timed = runs.filter((run) => sum(valuesOf(run, "step_time")) > 0);
  byId("times").append(...(timed.length ? timed.map(timeCard) : [note("No step has been timed yet.")]));
}

function showSettings(runs) {
  const keys = unique(runs.flatMap((run) => Object.keys(run.settings)));
  const rows = keys.map((key) => [key, ...runs.map((run) => `${run.settings[key] ?? "unset"}`)]);
  const differing = rows.filter(([key, ...values]) => key !== "run.dir" && unique(values).length > 1);
  byId("all-settings").append(table(["Key", ...runs.map(label)], rows));
  byId("differences").append(table(["Where the runs differ", ...runs.map(label)], differing));
  byId("differences").hidden = !differing.length;
}
