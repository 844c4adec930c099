
const MARGIN = { left: 48, right: 14, top: 10, bottom: 20 };
const FEW_POINTS = 24; // up to here each point is marked, and none is averaged

// The smallest round number that cuts `span` into at most `count` parts.
function roundInterval(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => power * factor * count >= span * (1 - 1e-9));
}

function valueAxis(lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of lists.flat()) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low === high) [low, high] = low ? [Math.min(0, low), Math.max(0, low)] : [0, 1];
  const [interval, room] = [roundInterval(high - low, 6), (high - low) / 20];
  [low, high] = [low - room, high + room];
  const [first, last] = [Math.ceil(low / interval), Math.floor(high / interval)];
  return { low, high, ticks: Array.from({ length: last - first + 1 }, (_, index) => (first + index) * interval) };
}

function movingAverage(values) {
  const reach = Math.max(2, Math.round(values.length / 100));
  return values.map((_, index) => mean(values.slice(Math.max(0, index - reach), index + reach + 1)));
}

// Of the points in one column of pixels, the lowest and the highest are drawn: few points, and no spike is lost.
function outline(steps, values, x, y) {
  const points = [];
  for (let start = 0, end = 0; start < steps.length; start = end) {
    let [low, high] = [start, start];
    for (; end < steps.length && Math.floor(x(steps[end])) === Math.floor(x(steps[start])); end++) {
      if (values[end] < values[low]) low = end;
      if (values[end] > values[high]) high = end;
    }
    points.push(...unique([Math.min(low, high), Math.max(low, high)]));
  }
  return "M" + points.map((index) => `${x(steps[index]).toFixed(1)} ${y(values[index]).toFixed(1)}`).join("L");
}

// One metric, with a curve for each run that has it. It is drawn once it has a width, and again when that changes.
class Chart {
  constructor({ metric, title = metric, remark = "", average = true }, runs) {
    this.average = average;
    this.curves = runs.filter((run) => run.series.has(metric)).map((run) => ({ run, ...run.series.get(metric) }));
    this.lastStep = Math.max(1, ...runs.map((run) => run.lastStep));
    this.plot = svg("svg", { role: "img", "aria-label": title });
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top, visibility: "hidden" });
    this.readout = html("div", { class: "readout" });
    const caption = html("figcaption", {}, html("h3", { title: metric }, title), note(remark));
    this.element = html("figure", { class: "card", "data-metric": metric }, caption, this.plot, this.readout);
    new ResizeObserver(() => this.draw()).observe(this.plot);
    this.point(null);
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect();
    if (!width) return;
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const { low, high, ticks } = valueAxis(this.curves.map((curve) => curve.values));
    const x = (this.x = (step) => left + (step / this.lastStep) * (right - left));
    const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
    const parts = ticks.flatMap((tick) => [
      svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 6)),
    ]);
    const interval = Math.max(1, roundInterval(this.lastStep, width / 60));
    for (let step = 0; step <= this.lastStep; step += interval) {
      parts.push(svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, step));
    }
    for (const { run, steps, values } of this.curves) {
      const [few, style] = [steps.length <= FEW_POINTS, `color: ${run.colour}`];
      const averaged = this.average && !few && byId("smooth").checked;
      if (averaged) parts.unshift(svg("path", { d: outline(steps, values, x, y), class: "raw", style }));
      parts.push(svg("path", { d: outline(steps, averaged ? movingAverage(values) : values, x, y), style }));
      if (few) parts.push(...steps.map((step, at) => svg("circle", { cx: x(step), cy: y(values[at]), r: 2.5, style })));
    }
    this.cursor.setAttribute("y2", bottom);
    this.plot.replaceChildren(...parts, this.cursor);
  }

  stepAt(event) {
    const share = (event.clientX - this.plot.getBoundingClientRect().left - this.x(0)) / (this.x(1) - this.x(0));
    return Math.min(this.lastStep, Math.max(0, Math.round(share)));
  }

  // Shows the values that are nearest to a step, or for null the latest.
  point(step) {
    const entries = this.curves.map(({ run, steps, values }) => {
      const index = step === null ? steps.length - 1 : nearest(steps, step);
      return html("span", { title: run.name }, swatch(run), `${number(values[index])} at step ${steps[index]}`);
    });
    this.readout.replaceChildren(...entries);
    const x = this.x?.(step) ?? 0;
    fill(this.cursor, { x1: x, x2: x, visibility: step === null ? "hidden" : "visible" }, []);
  }
}
