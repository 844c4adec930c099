
const MARGIN = { left: 48, right: 14, top: 10, bottom: 20 };
const SNAP = 6; // pixels to each side in which a pointer finds a point
const FEW_POINTS = 24; // up to here each point is marked, and none is averaged

// The smallest round number that cuts `span` into at most `count` parts.
function roundInterval(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => power * factor * count >= span * (1 - 1e-9));
}

function valueAxis(lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of lists) {
    low = values.reduce((least, value) => Math.min(least, value), low);
    high = values.reduce((most, value) => Math.max(most, value), high);
  }
  if (low === high) [low, high] = low ? [Math.min(0, low), Math.max(0, low)] : [0, 1];
  const [interval, room] = [roundInterval(high - low, 6), (high - low) / 20];
  [low, high] = [low - room, high + room];
  const [first, last] = [Math.ceil(low / interval), Math.floor(high / interval)];
  return { low, high, ticks: Array.from({ length: last - first + 1 }, (_, index) => (first + index) * interval) };
}

// The mean around each of the values from `start` to `end`, over `reach` more on each side.
function movingAverage(values, start, end, reach) {
  return Array.from({ length: end - start }, (_, offset) => {
    const [first, last] = [Math.max(0, start + offset - reach), Math.min(values.length - 1, start + offset + reach)];
    let total = 0;
    for (let index = first; index <= last; index++) total += values[index];
    return total / (last - first + 1);
  });
}

// The part of a curve between two steps. A line that crosses an edge keeps its point beyond it.
function partInView({ run, steps, values }, { first, last }, smooth) {
  const start = Math.max(0, steps.findLastIndex((step) => step <= first));
  const end = steps.findIndex((step) => step >= last) + 1 || steps.length;
  const reach = Math.max(2, Math.round((end - start) / 100));
  const averages = smooth && end - start > FEW_POINTS ? movingAverage(values, start, end, reach) : null;
  return { run, steps: steps.slice(start, end), values: values.slice(start, end), averages, window: 2 * reach + 1 };
}

// The height of a line between its points. Beyond its ends it is infinitely far away.
function interpolate(steps, values, step) {
  const after = steps.findIndex((each) => each > step);
  if (after < 1) return Infinity;
  const share = (step - steps[after - 1]) / (steps[after] - steps[after - 1]);
  return values[after - 1] + share * (values[after] - values[after - 1]);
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
// `view` is shared by all charts: the steps from `first` to `last`, and the `step` and `run` that are pointed at.
class Chart {
  constructor({ metric, title = metric, remark = "", average = !metric.startsWith("eval/") }, runs, view) {
    Object.assign(this, { metric, average, view, named: runs.length > 1 });
    this.curves = runs.filter((run) => run.series.has(metric)).map((run) => ({ run, ...run.series.get(metric) }));
    this.plot = svg("svg", { role: "application", tabindex: 0, "aria-label": title, "aria-describedby": "keys" });
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top });
    this.marker = svg("circle", { class: "marker", r: 4.5 });
    this.selection = svg("rect", { class: "selection", y: MARGIN.top, width: 0 });
    this.readout = html("div", { class: "readout" });
    this.zoomIn = html("button", { "aria-label": "Zoom in", tabindex: -1 }, "+");
    this.zoomOut = html("button", { "aria-label": "Zoom out", tabindex: -1 }, "−");
    const heading = html("div", {}, html("h3", { title: metric }, title), note(remark));
    const caption = html("figcaption", {}, heading, this.zoomOut, this.zoomIn);
    this.element = html("figure", { class: "card", "data-metric": metric }, caption, this.plot, this.readout);
    new ResizeObserver(() => this.plot.getBoundingClientRect().width === this.width || this.draw()).observe(this.plot);
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect();
    this.width = width;
    if (!width) return;
    const { first, last } = this.view;
    this.shown = this.curves.map((curve) => partInView(curve, this.view, this.average && byId("smooth").checked));
    const { low, high, ticks } = valueAxis(this.shown.map((curve) => curve.values));
    // A narrow range far from 0, as from 0.9995 to 0.9998, needs more digits.
    this.digits = clamp(Math.ceil(Math.log10(Math.max(-low, high) / (high - low))) + 2, 3, 12);
    const labels = ticks.map((tick) => number(tick, this.digits + 2));
    const left = Math.max(MARGIN.left, ...labels.map((text) => 7 * text.length));
    const [right, top, bottom] = [width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const x = (this.x = (step) => left + ((step - first) / (last - first)) * (right - left));
    const y = (this.y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top));
    const axes = ticks.flatMap((tick, index) => [
      svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, labels[index]),
    ]);
    const interval = Math.max(1, roundInterval(last - first, (right - left) / 50));
    for (let step = Math.ceil(first / interval) * interval; step <= last; step += interval) {
      axes.push(svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, step));
    }
    // All the steps' own values go below all the averages.
    const layers = [[], []];
    for (const curve of this.shown) {
      const { run, steps, values, averages } = curve;
      const path = (d, kind) => svg("path", { d, class: `${kind} ${run.line}` });
      const dot = (step, index) => svg("circle", { cx: x(step), cy: y(values[index]), r: 2.5 });
      const dots = steps.length <= FEW_POINTS ? steps.map(dot) : [];
      const own = [path(outline(steps, values, x, y), averages ? "raw" : ""), ...dots];
      const average = averages && outline(steps, averages, x, y);
      const smoothed = average ? [path(average, "halo"), path(average, "average")] : [];
      curve.drawn = [own, smoothed].map((parts) => svg("g", { style: `color: ${run.colour}` }, parts));
      curve.drawn.forEach((part, layer) => layers[layer].push(part));
    }
    const partings = this.curves.filter(({ run }) => run.parting).map(({ run }) => {
      const [x1, style] = [x(run.parting.step), `stroke: ${run.colour}`];
      return svg("line", { class: "parting dotted", x1, x2: x1, y1: top, y2: bottom, style });
    });
    const style = `clip-path: inset(0 ${MARGIN.right - 6}px 0 ${left - 6}px) view-box`;
    this.cursor.setAttribute("y2", bottom);
    this.selection.setAttribute("height", bottom - top);
    this.plot.replaceChildren(...axes, svg("g", { style }, partings, ...layers, this.cursor, this.marker, this.selection));
    this.point();
  }

  // The step under a pointer, with its fraction, and the pointer's height in the plot.
  position(event) {
    const { left, top } = this.plot.getBoundingClientRect();
    const step = (event.clientX - left - this.x(0)) / (this.x(1) - this.x(0));
    return { step: clamp(step, this.view.first, this.view.last), y: event.clientY - top };
  }

  // The run and the step that a pointer is nearest to. Many steps may share a pixel, so a spike attracts it.
  pick(event) {
    const pointer = this.position(event);
    const reach = event.pointerType === "touch" ? 2 * SNAP : SNAP;
    const found = this.shown.map(({ run, steps, values, averages }) => {
      const closest = nearest(steps, pointer.step);
      const across = (index) => Math.abs(this.x(steps[index]) - this.x(pointer.step));
      const near = [...steps.keys()].filter((index) => index === closest || across(index) <= reach);
      const usual = this.y(near.map((index) => values[index]).sort((a, b) => a - b)[near.length >> 1]);
      // To the stroke from the usual height out to the point, so that any part of a spike will do.
      const distance = (index) => {
        const tip = this.y(values[index]);
        const onStroke = clamp(pointer.y, Math.min(tip, usual), Math.max(tip, usual));
        return Math.hypot(across(index), pointer.y - onStroke);
      };
      const index = near.reduce((best, index) => (distance(index) < distance(best) ? index : best), closest);
      const toLine = Math.abs(this.y(interpolate(steps, averages ?? values, pointer.step)) - pointer.y);
      const toPoint = Math.hypot(across(index), this.y(values[index]) - pointer.y);
      return { run, step: steps[index], distance: Math.min(toLine, toPoint, distance(index) + SNAP / 2) };
    });
    return found.reduce((best, each) => (each.distance < best.distance ? each : best));
  }

  // Where the samples behind one of its points are. A count of trouble leads to those that had it.
  addressOf(run, step) {
    const { steps, values } = run.series.get(this.metric);
    const show = values[nearest(steps, step)] > 0 ? filterOf(this.metric) : undefined;
    return address(this.metric.startsWith("eval/") ? "held-out" : "samples", { run: run.name, step, show });
  }

  // Shows each curve's value at the step that is pointed at, or else its last in view.
  point() {
    if (!this.shown) return;
    const { step, run: pointed, last } = this.view;
    const entries = this.shown.map(({ run, steps, values, averages, drawn }) => {
      const index = nearest(steps, step ?? last);
      const value = `${number(values[index], this.digits)} at step ${steps[index]}`;
      const average = averages ? `, average ${number(averages[index], this.digits)}` : "";
      if (run === pointed) fill(this.marker, { cx: this.x(steps[index]), cy: this.y(values[index]) }, []);
      for (const part of drawn) part.classList.toggle("others", Boolean(pointed) && run !== pointed);
      const link = { href: this.addressOf(run, steps[index]), tabindex: -1, class: run === pointed ? "pointed" : "" };
      return html("a", link, swatch(run), this.named ? `${run.name}: ` : "", value, average);
    });
    const windows = unique(this.shown.filter((curve) => curve.averages).map((curve) => curve.window)).join(" or ");
    this.readout.replaceChildren(...entries, note(windows && `Thin line: each step. Bold: average of ${windows}.`));
    const x = this.x(step ?? last);
    fill(this.cursor, { x1: x, x2: x, visibility: step === null ? "hidden" : "visible" }, []);
    fill(this.marker, { visibility: this.shown.some(({ run }) => run === pointed) ? "visible" : "hidden" }, []);
  }

  // Shades the steps between two.
  select(from, to) {
    fill(this.selection, { x: this.x(Math.min(from, to)), width: Math.abs(this.x(to) - this.x(from)) }, []);
  }
}
