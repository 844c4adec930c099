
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

// A chat comes as pairs of a role and a text.
function textOrChat(value) {
  const message = ([role, text]) => html("div", { class: "message" }, html("span", {}, visible(role)), visible(text));
  return Array.isArray(value) ? value.map(message) : visible(value);
}
const promptOf = ({ chat, prompt }) => html("div", { class: "text prompt" }, textOrChat(chat ?? prompt));
function thumbnails(names, urls) {
  const image = (name) =>
    urls[name] ? html("img", { src: urls[name], alt: "An image that the model saw", title: name }) : note("[image]");
  return names.length ? html("div", { class: "thumbnails" }, names.map(image)) : [];
}
const fields = (pairs = []) =>
  pairs.map(([name, value]) =>
    html("div", { class: "field" }, html("span", {}, `${visible(name)}: `), textOrChat(value)),
  );

const failedCalls = (sample) => (sample.faults ?? []).filter((call) => call.status !== "ok");
const slowRewards = (sample) => sample.extras?.find(([name]) => name === "timed_out")?.[1];
// What can go wrong with one sample, by the word in the address: the text in the menu, the test, and the sample's tag.
const TROUBLES = {
  callfailed: ["A tool call failed", (sample) => failedCalls(sample).length, "failed call"],
  timeout: [
    "A tool or a reward timed out",
    (sample) => slowRewards(sample) || failedCalls(sample).some((call) => call.status === "timeout"),
    "timed out",
  ],
  nocall: ["No tool call", (sample) => sample.calls === 0],
  broken: ["An episode failed", (sample) => sample.failure, "episode failed"],
  skipped: ["A sample was skipped", (sample) => sample.skipped, "skipped"],
  truncated: ["Some truncated", (sample) => sample.finish_reason === "length"],
  unscored: ["Some without a reward", (sample) => !Number.isFinite(sample.reward)],
};

// A tag for each kind of trouble that the samples have. For several samples it says how many have it.
function troubleTags(samples) {
  return Object.values(TROUBLES).flatMap(([, has, tag]) => {
    const count = tag ? samples.filter(has).length : 0;
    const share = samples.length > 1 ? `: ${count} of ${samples.length}` : "";
    return count ? [html("span", { class: "tag" }, tag + share)] : [];
  });
}

// The samples of one prompt, with what the overview says of them.
class Group {
  constructor(samples, step, passReward, urls) {
    const { group: id, prompt, chat, source, columns, promptImages: images = [] } = samples[0];
    const rewards = samples.map((sample) => sample.reward).filter(Number.isFinite);
    Object.assign(this, { id, prompt, chat, source, columns, images, urls, samples, step });
    this.reward = rewards.length ? mean(rewards.sort((a, b) => a - b)) : null; // sorted, so that equal sets agree
    this.spread = rewards.length ? rewards.at(-1) - rewards[0] : 0;
    this.passed = rewards.filter((reward) => reward >= passReward).length;
    this.allPassed = this.passed === samples.length;
    this.allFailed = !this.passed && rewards.length > 0;
    this.tokens = mean(samples.map((sample) => sample.tokens));
    const tokens = samples.flatMap((sample) => sample.shades ?? []).flat();
    this.largestAdvantage = tokens.reduce((largest, [, advantage]) => Math.max(largest, Math.abs(advantage)), 0);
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
    const own = (sample) => [sample.prompt, sample.chat, sample.failure, sample.skipped, textOf(sample)];
    const errors = samples.flatMap(failedCalls).map((call) => call.result);
    const texts = [this.source, this.columns, samples.map(own), errors].flat(Infinity);
    return texts.some((each) => each?.toLowerCase().includes(text));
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
    const name = html("strong", {}, `Group ${this.id}`);
    return facts(name, `reward ${reward}`, this.outcome(), change, ...troubleTags(this.samples));
  }
}

function groupsOf(samples, step, passReward) {
  const byGroup = new Map();
  for (const sample of samples) byGroup.set(sample.group, [...(byGroup.get(sample.group) ?? []), sample]);
  const urls = Object.assign({}, ...samples.map((sample) => sample.thumbnails));
  return [...byGroup.values()].map((members) => new Group(members, step, passReward, urls));
}

// Pairs groups by their rows and not by their numbers, because the held-out data may change when a run resumes.
function pairUp(groups, others) {
  const row = (group) => JSON.stringify([group.prompt, group.columns, group.images]);
  const waiting = new Map(others.map((group) => [row(group), []]));
  for (const group of others) waiting.get(row(group)).push(group);
  for (const group of groups) group.before = waiting.get(row(group))?.shift() ?? null;
}

// Text that the model was given, with these errors of tools marked in it.
function withErrors(text, [error, ...others]) {
  if (error === undefined) return [visible(text)];
  const marked = () => html("span", { class: "error" }, visible(error));
  return text.split(error).flatMap((part, index) => [...(index ? [marked()] : []), ...withErrors(part, others)]);
}

// Tokens in green where their advantage is above 0 and in red where it is below, the stronger the nearer to `largest`.
function shaded(tokens, largest, errors) {
  const parts = [];
  for (const [text, advantage] of tokens) {
    const strength = Math.round(55 * Math.sqrt(Math.abs(advantage) / largest));
    const style = `background: color-mix(in srgb, var(--${tone(advantage) || "card"}) ${strength}%, transparent)`;
    const title = `advantage ${number(advantage)}`;
    if (advantage !== null) parts.push(html("span", { class: "token", style, title }, visible(text)));
    else parts.push((typeof parts.at(-1) === "string" ? parts.pop() : "") + text);
  }
  return parts.flatMap((part) => (typeof part === "string" ? withErrors(part, errors) : [part]));
}

// A sample's text. An episode is shown whole, with its trained tokens marked, and has more branches if its history was
// rewritten. `largest` is the group's largest advantage of a token, or 0 for no shading.
function answer(sample, largest) {
  const { branches, shades } = sample;
  const errors = unique(failedCalls(sample).map((call) => call.result).filter(Boolean));
  const span = ([text, trained]) => (trained ? html("mark", {}, visible(text)) : withErrors(text, errors));
  const tokens = (index) => (largest && shades?.[index].length ? shaded(shades[index], largest, errors) : null);
  if (!branches) return html("div", { class: "text completion" }, tokens(0) ?? visible(sample.completion));
  return branches.flatMap((spans, index) => [
    ...(branches.length > 1 ? [note(`Branch ${index + 1} of ${branches.length}`)] : []),
    html("div", { class: "text episode" }, tokens(index) ?? spans.flatMap(span)),
  ]);
}

// What went wrong with a sample, and what that meant for it.
function troubleNotices(sample, { advantages }) {
  const call = ({ name, status, result, shown }) => {
    const outcome = { ok: "ran", failed: "failed", timeout: "timed out" }[status];
    const unread = shown ? "" : " (the model never read this, as the episode had no room left)";
    return `${name ? `The call of ${name}` : "A call"} ${outcome}${unread}${result ? `: ${result}` : "."}`;
  };
  const texts = [
    ...(sample.faults ?? []).map(call),
    slowRewards(sample) && `The reward ${slowRewards(sample)} timed out.`,
    sample.failure && `The episode failed: ${sample.failure}`,
    sample.skipped && `Skipped, so it ${advantages ? "was not trained on" : "is not in the mean"}: ${sample.skipped}`,
  ];
  return texts.filter(Boolean).map((text) => html("p", { class: "notice" }, visible(text)));
}

// The samples that the filter is about come first, and are marked. Otherwise the best comes first.
function sampleCards(group, kind, isSought, largest) {
  const { advantages } = kind;
  const format = formatFor(group.samples.map((sample) => sample.reward));
  const better = (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0;
  return group.samples.toSorted((a, b) => isSought(b) - isSought(a) || better(a, b)).map((sample) => {
    const { reward, advantage, prompt } = sample;
    const parts = Object.entries(sample.rewards ?? {});
    const signed = `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`;
    const line = facts(
      html("strong", {}, `reward ${format(reward)}`),
      ...(parts.length > 1 ? parts.map(([name, value]) => `${visible(name)} ${formatFor([value])(value)}`) : []),
      advantages && !sample.skipped && html("span", { class: tone(advantage) }, signed),
      counted(sample.tokens, "token") + (sample.finish_reason === "length" ? ", truncated" : ""),
      ...troubleTags([sample]),
    );
    return html(
      "div",
      { class: isSought(sample) ? "sample sought" : "sample" },
      line,
      troubleNotices(sample, kind),
      prompt === undefined || (prompt === group.prompt && `${sample.chat}` === `${group.chat}`) ? [] : promptOf(sample),
      answer(sample, largest),
      thumbnails((sample.images ?? []).filter((name) => !group.images.includes(name)), group.urls),
      fields(sample.extras?.filter(([name]) => name !== "timed_out")),
    );
  });
}

function groupCard(group, kind, filter, shade) {
  const largest = shade ? group.largestAdvantage : 0;
  const isSought = (sample) => Boolean(TROUBLES[filter]?.[1](sample));
  const remarks = [
    visible(group.source ?? ""),
    kind.advantages && !group.spread && !group.largestAdvantage ? "no signal, as the rewards do not differ" : "",
    largest ? `green tokens are made likelier and red ones less likely; the strongest is ±${number(largest)}` : "",
    !largest && group.samples.some((sample) => sample.branches) ? kind.marks : "",
  ];
  const side = (each) => {
    const heading = kind.compares ? html("h4", {}, each.step ? `After step ${each.step}` : "Before training") : [];
    return html("div", { class: "side" }, heading, sampleCards(each, kind, isSought, largest));
  };
  return [
    group.headline(),
    note(remarks.filter(Boolean).join(" · ")),
    ...[thumbnails(group.images, group.urls)].flat(),
    ...(group.prompt === undefined ? [] : [promptOf(group)]),
    ...fields(group.columns),
    html("div", { class: "sides" }, [group.before, group].filter(Boolean).map(side)),
  ];
}
