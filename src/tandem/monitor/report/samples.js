
// Control characters would be invisible, and direction marks would rearrange the text around them.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function visible(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null);
  return text.replace(UNSEEN, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function sampleRow(sample, functions) {
  const sign = Math.sign(sample.advantage);
  const extras = Object.entries(sample.extras ?? {}).map(([name, value]) => `${name}: ${visible(value)}`);
  return [
    number(sample.reward),
    ...functions.map((name) => number(sample.rewards?.[name])),
    html("span", { class: sign > 0 ? "good" : sign < 0 ? "bad" : "" }, sign > 0 ? "+" : "", number(sample.advantage)),
    sample.finish_reason === "length" ? `${sample.tokens}, truncated` : sample.tokens,
    [
      html("div", { class: "text" }, visible(sample.completion ?? "")),
      html("div", { class: "note extras" }, extras.join("\n")),
    ],
  ];
}

function groupCard(samples) {
  const rewards = samples.map((sample) => sample.reward).filter((reward) => typeof reward === "number");
  const names = unique(samples.flatMap((sample) => Object.keys(sample.rewards ?? {})));
  const functions = names.length > 1 ? names : [];
  const { group, prompt, source } = samples[0];
  const facts = [
    rewards.length ? `Mean reward ${number(mean(rewards))}` : "No reward",
    unique(rewards).length > 1 ? "" : "no signal, as the rewards do not differ",
    visible(source ?? ""),
  ];
  const rows = samples.toSorted((a, b) => b.advantage - a.advantage).map((sample) => sampleRow(sample, functions));
  return html(
    "div",
    { class: "card group" },
    html("h3", {}, `Group ${group}`),
    note(facts.filter(Boolean).join(" · ")),
    prompt === undefined ? [] : html("div", { class: "text prompt" }, visible(prompt)),
    table(["Reward", ...functions, "Advantage", "Tokens", "Completion"], rows),
  );
}

function whyAbsent(run, step) {
  if (run.samples[step] === null) {
    const command = `tandem report ${shellWord(run.folder)} --steps ${step} --output step-${step}.html`;
    return [`Step ${step} is left out, to keep this page small. To see it: `, html("code", {}, command)];
  }
  if (run.settings["run.save_rollouts"] === false) return "This run keeps no samples, as run.save_rollouts is false.";
  return run.held.length ? `The run folder has no samples of step ${step}.` : "This page has no samples of this run.";
}

class SampleBrowser {
  constructor(runs) {
    byId("run").append(...runs.map((run) => html("option", {}, run.name)));
    byId("run").hidden = runs.length === 1;
    byId("run").onchange = () => this.open(runs[byId("run").selectedIndex], this.step);
    byId("step").onchange = () => this.show(Math.round(byId("step").valueAsNumber) || this.step);
    byId("slider").oninput = () => this.show(this.run.held[byId("slider").valueAsNumber]);
    byId("previous").onclick = () => this.show(this.run.held.findLast((step) => step < this.step));
    byId("next").onclick = () => this.show(this.run.held.find((step) => step > this.step));
    this.ready = this.open(runs[0], runs[0].held.at(-1) ?? runs[0].lastStep);
  }

  open(run, step) {
    this.run = run;
    const [held, saved] = [run.held.length, Object.keys(run.samples).length];
    Object.assign(byId("slider"), { max: Math.max(0, held - 1), disabled: held < 2 });
    byId("coverage").textContent =
      held < saved
        ? `This page holds ${held} of the ${saved} saved steps. The arrows, the slider and the curves go to those; ` +
          "type another step to learn how to get it."
        : "";
    return this.show(step);
  }

  showNear(step) {
    return this.show(this.run.held[nearest(this.run.held, step)] ?? step);
  }

  async show(step) {
    const run = this.run;
    byId("step").value = this.step = step;
    byId("slider").value = nearest(run.held, step);
    byId("previous").disabled = !(run.held[0] < step);
    byId("next").disabled = !(run.held.at(-1) > step);
    const samples = run.samples[step] ? await inflate(run.samples[step]) : [];
    if (run !== this.run || step !== this.step) return; // the reader has moved on
    const groups = unique(samples.map((sample) => sample.group));
    const cards = groups.map((group) => groupCard(samples.filter((sample) => sample.group === group)));
    byId("groups").replaceChildren(...(cards.length ? cards : [html("p", { class: "notice" }, whyAbsent(run, step))]));
  }
}
