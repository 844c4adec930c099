
// By the word in the address: the text in the menu, and what keeps a group or what puts it first.
const FILTERS = {
  all: ["All groups", () => true],
  changed: ["Reward changed", (group) => group.change],
  better: ["Better", (group) => group.change > 0],
  worse: ["Worse", (group) => group.change < 0],
  reworded: ["Answer changed", (group) => group.before && group.answers !== group.before.answers],
  signal: ["Rewards differ", (group) => group.spread],
  failed: ["All failed", (group) => group.allFailed],
  passed: ["All passed", (group) => group.allPassed],
  ...Object.fromEntries(
    Object.entries(TROUBLES).map(([word, [text, has]]) => [word, [text, (group) => group.samples.some(has)]]),
  ),
};
const ORDERS = {
  change: ["Largest change first", (group) => Math.abs(group.change)],
  number: ["By number", (group) => -group.id],
  lowest: ["Lowest reward first", (group) => -(group.reward ?? Infinity)],
  highest: ["Highest reward first", (group) => group.reward ?? -Infinity],
  spread: ["Widest spread first", (group) => group.spread],
  longest: ["Longest first", (group) => group.tokens],
};
const COMPARING = ["changed", "better", "worse", "reworded", "change"];
const ABOUT_TOOLS = ["callfailed", "nocall"];
const EVAL_COMMAND = "tandem eval CONFIG --model.name MODEL --output samples.jsonl";

const HELD_OUT = {
  section: "held-out",
  title: "Held-out answers",
  noun: "held-out answers",
  files: "evals",
  marks: "the model's own tokens are marked",
  compares: true,
};
const TRAINING = {
  section: "samples",
  title: "Training samples",
  noun: "samples",
  files: "samples",
  marks: "the trained tokens are marked",
  advantages: true,
};

const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const option = (value, text) => html("option", { value }, text);
const wholeNumber = (text) => (/^\d+$/.test(text) ? Number(text) : undefined);
const heldSteps = (files) => Object.keys(files).filter((step) => files[step]).map(Number);

// A section that shows one step of one run: an overview of its groups, and one of them in full.
class Browser {
  constructor(kind, runs) {
    Object.assign(this, { kind, runs, element: byId(kind.section), place: {} });
    this.element.append(byId("browser").content.cloneNode(true));
    this.part("h2").append(kind.title);
    const named = [...this.element.querySelectorAll("[name]")].map((control) => [control.name, control]);
    const { run, step, before, slider, previous, next, show, sort, find } = (this.controls = Object.fromEntries(named));
    const hasTools = runs.some((run) => ["", "eval/"].some((prefix) => run.series.has(`${prefix}tools/call_frequency`)));
    const pointless = [...(kind.compares ? [] : COMPARING), ...(hasTools ? [] : ABOUT_TOOLS)];
    const offered = (menu) => Object.keys(menu).filter((word) => !pointless.includes(word));
    [this.filters, this.orders] = [offered(FILTERS), offered(ORDERS)];
    show.append(...this.filters.map((word) => option(word, FILTERS[word][0])));
    sort.append(...this.orders.map((word) => option(word, ORDERS[word][0])));
    run.append(...runs.map(({ name }) => option(name, name)));
    run.hidden = runs.length === 1;

    // A held-out group is the same prompt at every step, so it stays open.
    const at = (step) => ({ step, group: kind.compares ? this.place.group : undefined });
    run.onchange = () => {
      const saved = this.place.step in runs[run.selectedIndex][kind.files];
      this.move({ ...at(saved ? this.place.step : undefined), run: run.value, before: undefined });
    };
    step.onchange = () => this.move(at(wholeNumber(step.value) ?? this.place.step));
    slider.oninput = () => (step.value = this.held[slider.valueAsNumber]);
    slider.onchange = () => this.move(at(this.held[slider.valueAsNumber]));
    previous.onclick = () => this.move(at(this.held.findLast((step) => step < this.place.step)));
    next.onclick = () => this.move(at(this.held.find((step) => step > this.place.step)));
    this.controls.shade.onchange = () => this.showGroup();
    before.onchange = () => this.move({ before: before.value });
    for (const menu of [show, sort]) menu.onchange = () => this.move({ [menu.name]: menu.value, group: undefined });
    find.oninput = () => this.move({ find: find.value, group: undefined }, { replace: Boolean(this.place.find) });
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  move(changes, options = {}) {
    return go(address(this.kind.section, { ...this.place, ...changes }), { stay: true, ...options });
  }

  // Shows the place that an address names. What it leaves out gets its default.
  async show(wanted) {
    const run = wanted.run === undefined ? this.runs[0] : this.runs.find(({ name }) => name === wanted.run);
    const files = run?.[this.kind.files] ?? {};
    const held = (this.held = heldSteps(files));
    const step = wholeNumber(wanted.step) ?? held.at(-1) ?? run?.lastStep;
    const earlier = this.kind.compares ? held.filter((each) => each < step) : [];
    const before = earlier.find((each) => each === wholeNumber(wanted.before));
    const show = this.filters.find((word) => word === wanted.show);
    const sort = this.orders.find((word) => word === wanted.sort);
    const place = { run: run?.name ?? wanted.run, step, group: undefined, before, show, sort, find: wanted.find };
    const overview = address(this.kind.section, place);
    this.place = Object.assign(place, { group: wholeNumber(wanted.group) });
    this.setControls(files, earlier);

    if (overview !== this.overview) {
      const passReward = run?.settings["eval.pass_reward"] ?? 1;
      const load = async (step) => groupsOf(files[step] ? await inflate(files[step]) : [], step, passReward);
      const [groups, others] = await Promise.all([step, before ?? earlier[0]].map(load));
      if (place !== this.place) return; // the reader has moved on
      pairUp(groups, others);
      Object.assign(this, { overview, groups });
      this.showOverview(others, passReward);
      this.part(".panes").hidden = !groups.length;
      this.part(".absent").hidden = groups.length > 0;
      this.part(".absent").replaceChildren(...(groups.length ? [] : this.whyAbsent(run, files)));
    }
    this.showGroup();
  }

  setControls(files, earlier) {
    const { controls, place, held } = this;
    controls.before.replaceChildren(...earlier.map((step) => option(step, `step ${step}`)));
    controls.before.parentElement.hidden = !earlier.length;
    const defaults = { before: earlier[0], show: this.filters[0], sort: this.orders[0] };
    for (const name of ["run", "step", "before", "show", "sort", "find"]) {
      controls[name].value = place[name] ?? defaults[name] ?? "";
    }
    Object.assign(controls.slider, { max: held.length - 1, value: nearest(held, place.step), hidden: held.length < 3 });
    controls.previous.disabled = !(held[0] < place.step);
    controls.next.disabled = !(held.at(-1) > place.step);
    const saved = Object.keys(files).length;
    this.part(".coverage").textContent =
      held.length < saved
        ? `This page holds ${held.length} of the ${saved} saved steps. The arrows and the slider go to those.`
        : "";
  }

  showOverview(others, passReward) {
    const { groups, controls, place } = this;
    const [keeps, rank] = [FILTERS[controls.show.value][1], ORDERS[controls.sort.value][1]];
    const text = controls.find.value.toLowerCase();
    const kept = groups.filter((group) => keeps(group) && (!text || group.has(text)));
    this.listed = kept.sort((a, b) => rank(b) - rank(a) || a.id - b.id);
    const row = (group) => {
      const link = { href: address(this.kind.section, { ...place, group: group.id }), "data-group": group.id };
      const answers = group.before ? [`before: ${group.before.typical}`, `after: ${group.typical}`] : [];
      const texts = [group.prompt ?? "", ...answers].map((text) => note(visible(text.slice(0, 200))));
      return html("a", link, group.headline(), texts);
    };
    this.part(".rows").replaceChildren();
    fill(this.part(".rows"), {}, this.listed.map(row));

    const count = (word) => groups.filter(FILTERS[word][1]).length;
    const paired = groups.filter((group) => group.before).length;
    const changes = `${count("better")} better, ${count("worse")} worse, ${paired - count("changed")} the same`;
    const all = groups.some((group) => group.samples.length > 1) ? "all " : "";
    const samples = groups.flatMap((group) => group.samples);
    const having = (word) => samples.filter(TROUBLES[word][1]).length;
    const calls = counted(samples.flatMap(failedCalls).length, "tool call");
    const isUnrecorded = ABOUT_TOOLS.includes(place.show) && samples.some((each) => each.branches && !each.faults);
    const sentences = [
      `${counted(groups.length, "group")}: ${count("passed")} ${all}passed, ${count("failed")} ${all}failed.`,
      having("callfailed") ? `${calls} failed, in ${counted(having("callfailed"), "episode")}.` : "",
      isUnrecorded ? "The outcomes of tool calls were not saved for this step." : "",
      having("broken") ? `${counted(having("broken"), "episode")} failed.` : "",
      having("timeout") ? `${counted(having("timeout"), "sample")} had a time-out.` : "",
      having("skipped") ? `${counted(having("skipped"), "sample")} skipped.` : "",
      others.length ? `Since step ${others[0].step}: ${changes}.` : "",
      others.length && paired < groups.length ? `Not evaluated then: ${groups.length - paired}.` : "",
      `A sample passes with a reward of ${passReward} or more (eval.pass_reward).`,
      kept.length < groups.length ? `${kept.length} shown.` : "",
    ];
    this.part(".counts").textContent = sentences.filter(Boolean).join(" ");
  }

  showGroup() {
    const id = (this.place.group ??= this.listed[0]?.id);
    const group = this.groups.find((group) => group.id === id);
    const missing = id === undefined ? "No group matches." : `This step has no group ${id}.`;
    const { shade } = this.controls;
    shade.parentElement.hidden = !this.groups.some((group) => group.largestAdvantage);
    const card = group ? groupCard(group, this.kind, this.place.show, shade.checked) : [note(missing)];
    this.part(".group").replaceChildren(...card);
    this.part(".rows [aria-current]")?.removeAttribute("aria-current");
    const [rows, row] = [this.part(".rows"), this.part(`.rows [data-group="${id}"]`)];
    if (!row) return;
    row.setAttribute("aria-current", "true");
    const offset = row.getBoundingClientRect().top - rows.getBoundingClientRect().top;
    if (offset < 0 || offset > rows.clientHeight) rows.scrollTop += offset;
  }

  // Brings the top of the group into view. On a narrow screen it is below the overview, which only a click leaves.
  revealGroup() {
    const card = this.part(".group");
    const { top } = card.getBoundingClientRect();
    const isBelow = top > innerHeight - 100 && this.part(".rows").contains(document.activeElement);
    if (top < document.querySelector("nav").offsetHeight || isBelow) card.scrollIntoView();
  }

  whyAbsent(run, files) {
    const { step } = this.place;
    if (!run) return [`This page has no run named ${visible(this.place.run)}.`];
    if (files[step] === null) {
      const command = `tandem report ${shellWord(run.folder)} --steps ${step} --output step-${step}.html`;
      const closest = this.held[nearest(this.held, step)];
      const link = html("a", { href: address(this.kind.section, { run: run.name, step: closest }) }, `step ${closest}`);
      const instead = this.held.length ? [" The nearest here is ", link, "."] : [];
      return [`Step ${step} is left out, to keep this page small. To see it: `, html("code", {}, command), ...instead];
    }
    if (this.kind.compares && !run.series.has("eval/completions/mean_length")) return ["This run has no evaluation; see data.eval."];
    if (run.settings["run.save_rollouts"] === false) return ["This run keeps no samples: run.save_rollouts is false."];
    const saved = Object.keys(files).length > 0;
    const advice = this.kind.compares && !saved ? [" To save a model's: ", html("code", {}, EVAL_COMMAND)] : [];
    return [`The run folder has no ${this.kind.noun} of step ${step}.`, ...advice];
  }
}
