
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

// The result so far, and the best evaluation.
function evaluationCells(run) {
  const metric = ["eval/reward", "eval/teacher/kl"].find((each) => run.series.has(each));
  if (!metric) return ["not evaluated", "none"];
  const { steps, values } = run.series.get(metric);
  const [sign, name] = metric === "eval/reward" ? [1, ""] : [-1, "KL "];
  const best = values.reduce((found, value, index) => (sign * value > sign * values[found] ? index : found), 0);
  const format = (value) => name + formatFor([values[0], values.at(-1), values[best]])(value);
  const when = (step) => (step ? `at step ${step}` : "before training");
  const link = (index, text) => html("a", { href: address("held-out", { run: run.name, step: steps[index] }) }, text);
  const start = steps.length > 1 ? `${format(values[0])} ${when(steps[0])} → ` : "";
  const since = steps.at(-1) < run.lastStep ? ", not evaluated since" : "";
  return [
    [start, link(steps.length - 1, `${format(values.at(-1))} ${when(steps.at(-1))}`), since],
    link(best, `${format(values[best])} ${when(steps[best])}`),
  ];
}

// Where a run was forked, and where its curves leave those of another run on the page.
function originNotes(run) {
  const fork = run.fork && [` was forked from ${run.fork.dir} after step ${run.fork.step}.`];
  const { other, step } = run.parting ?? {};
  const next = html("a", { href: address("samples", { run: run.name, step: step + 1 }) }, `step ${step + 1}`);
  const ending = step < Math.min(run.lastStep, other?.lastStep) ? [", and they part at ", next, "."] : ["."];
  const parting = other && [" has the curves of ", label(other), ` up to step ${step}`, ...ending];
  return [fork, parting].filter(Boolean).map((words) => html("p", { class: "origin" }, label(run), words));
}

function showSummary(runs) {
  const rows = runs.map((run) => {
    // Training rewards are noisy, so each end is the mean over a tenth of the run.
    const rewards = valuesOf(run, "reward");
    const tenth = Math.ceil(rewards.length / 10);
    const [first, last] = [mean(rewards.slice(0, tenth)), mean(rewards.slice(-tenth))];
    const gaps = ["logprob_gap/max", "logprob_gap/probe"].flatMap((metric) => valuesOf(run, metric));
    const [model, planned] = [`${run.settings["model.name"] ?? "unknown"}`, run.settings["run.steps"]];
    return [
      label(run),
      html("span", { title: model }, model.split("/").slice(-2).join("/")),
      planned ? `${run.lastStep} of ${planned}` : run.lastStep,
      rewards.length > 1 ? fromTo(first, last) : formatFor([first])(first),
      ...evaluationCells(run),
      gaps.length ? number(gaps.reduce((largest, gap) => Math.max(largest, gap))) : "not measured",
      duration(sum(valuesOf(run, "step_time"))),
    ];
  });
  const results = ["Reward, first and last tenth", "Evaluation", "Best evaluation", "Largest gap", "Time"];
  const changes = runs.flatMap((run) =>
    run.changes.map((change) => html("p", { class: "notice" }, label(run), ` went on with changes. ${change}`)),
  );
  const summary = table(["Run", "Model", "Steps", ...results], rows, { class: "stacks" });
  byId("summary").append(summary, ...runs.flatMap(originNotes), ...changes);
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
  rows.push(["Changed during the run", ...runs.map((run) => run.changes.join(". ") || "nothing")]);
  const differing = rows.filter(([key, ...values]) => key !== "run.dir" && unique(values).length > 1);
  const same = note("The runs have the same settings, and their folders record no difference in data or rewards.");
  const differences = table(["Where the runs differ", ...runs.map(label)], differing, { class: "stacks" });
  byId("all-settings").append(table(["Key", ...runs.map(label)], rows, { class: "stacks" }));
  byId("differences").append(differing.length ? differences : same);
  byId("differences").hidden = runs.length === 1;
}
