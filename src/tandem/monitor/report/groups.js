
// Control characters would be invisible, and direction marks would rearrange the text around them.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function visible(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null);
  return text.replace(UNSEEN, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const textOf = (sample) => sample.completion ?? sample.branches.flat().map(([text]) => text).join("");
const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");
const facts = (...items) =>
  html("div", { class: "facts" }, items.filter(Boolean).map((item) => html("span", {}, item)));
const fields = (pairs = []) =>
  pairs.map(([name, text]) => html("div", { class: "field" }, html("span", {}, `${visible(name)}: `), visible(text)));

// The samples of one prompt, with what the overview says of them.
class Group {
  constructor(samples, step, passReward) {
    const { group: id, prompt, source, columns } = samples[0];
    const rewards = samples.map((sample) => sample.reward).filter(Number.isFinite);
    Object.assign(this, { id, prompt, source, columns, samples, step });
    this.reward = rewards.length ? mean(rewards.sort((a, b) => a - b)) : null; // sorted, so that equal sets agree
    this.spread = rewards.length ? rewards.at(-1) - rewards[0] : 0;
    this.passed = rewards.filter((reward) => reward >= passReward).length;
    this.allPassed = this.passed === samples.length;
    this.allFailed = !this.passed && rewards.length > 0;
    this.tokens = mean(samples.map((sample) => sample.tokens));
    this.before = null; // the same prompt in another evaluation
  }

  get change() {
    return this.reward === null || (this.before?.reward ?? null) === null ? 0 : this.reward - this.before.reward;
  }

  get answers() {
    return JSON.stringify(this.samples.map(textOf));
  }

  // The answer whose reward is nearest to the mean.
  get typical() {
    const distance = (sample) => Math.abs((sample.reward ?? Infinity) - this.reward);
    return textOf(this.samples.reduce((best, sample) => (distance(sample) < distance(best) ? sample : best)));
  }

  has(text) {
    const samples = [...this.samples, ...(this.before?.samples ?? [])];
    const texts = samples.flatMap((sample) => [sample.prompt, sample.failure, textOf(sample)]);
    return [this.source, ...(this.columns ?? []).flat(), ...texts].some((each) => each?.toLowerCase().includes(text));
  }

  outcome() {
    const all = this.samples.length > 1 ? "all " : "";
    if (this.reward === null) return "no reward";
    if (this.allPassed) return html("span", { class: "good" }, `${all}passed`);
    if (this.allFailed) return html("span", { class: "bad" }, `${all}failed`);
    return `${this.passed} of ${this.samples.length} passed`;
  }

  // One line about it, for the overview and for its card.
  headline() {
    const reward = this.before ? fromTo(this.before.reward, this.reward) : formatFor([this.reward])(this.reward);
    const change = this.change ? html("span", { class: tone(this.change) }, this.change > 0 ? "better" : "worse") : "";
    return facts(html("strong", {}, `Group ${this.id}`), `reward ${reward}`, this.outcome(), change);
  }
}

function groupsOf(samples, step, passReward) {
  const byGroup = new Map();
  for (const sample of samples) byGroup.set(sample.group, [...(byGroup.get(sample.group) ?? []), sample]);
  return [...byGroup.values()].map((members) => new Group(members, step, passReward));
}

// Pairs groups by their rows and not by their numbers, because the held-out data may change when a run resumes.
function pairUp(groups, others) {
  const row = (group) => JSON.stringify([group.prompt, group.columns]);
  const waiting = new Map(others.map((group) => [row(group), []]));
  for (const group of others) waiting.get(row(group)).push(group);
  for (const group of groups) group.before = waiting.get(row(group))?.shift() ?? null;
}

// A whole episode, with its trained tokens marked. It has more branches if its history was rewritten.
function episode(branches) {
  const span = ([text, trained]) => (trained ? html("mark", {}, visible(text)) : visible(text));
  return branches.flatMap((spans, index) => [
    ...(branches.length > 1 ? [note(`Branch ${index + 1} of ${branches.length}`)] : []),
    html("div", { class: "text episode" }, spans.map(span)),
  ]);
}

function sampleCards(group, { advantages }) {
  const format = formatFor(group.samples.map((sample) => sample.reward));
  const bestFirst = group.samples.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  return bestFirst.map((sample) => {
    const { reward, advantage, prompt, failure, branches } = sample;
    const parts = Object.entries(sample.rewards ?? {});
    const signed = `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`;
    const line = facts(
      html("strong", {}, `reward ${format(reward)}`),
      ...(parts.length > 1 ? parts.map(([name, value]) => `${visible(name)} ${formatFor([value])(value)}`) : []),
      advantages && html("span", { class: tone(advantage) }, signed),
      counted(sample.tokens, "token") + (sample.finish_reason === "length" ? ", truncated" : ""),
    );
    return html(
      "div",
      { class: "sample" },
      line,
      prompt === undefined || prompt === group.prompt ? [] : html("div", { class: "text prompt" }, visible(prompt)),
      branches ? episode(branches) : html("div", { class: "text completion" }, visible(sample.completion)),
      failure ? html("p", { class: "notice" }, `The environment failed: ${visible(failure)}`) : [],
      fields(sample.extras),
    );
  });
}

function groupCard(group, kind) {
  const remarks = [
    visible(group.source ?? ""),
    kind.advantages && !group.spread ? "no signal, as the rewards do not differ" : "",
    group.samples.some((sample) => sample.branches) ? kind.marks : "",
  ];
  const side = (each) => {
    const heading = kind.compares ? html("h4", {}, each.step ? `After step ${each.step}` : "Before training") : [];
    return html("div", { class: "side" }, heading, sampleCards(each, kind));
  };
  return [
    group.headline(),
    note(remarks.filter(Boolean).join(" · ")),
    ...(group.prompt === undefined ? [] : [html("div", { class: "text prompt" }, visible(group.prompt))]),
    ...fields(group.columns),
    html("div", { class: "sides" }, [group.before, group].filter(Boolean).map(side)),
  ];
}
