"use strict";

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;

// Strings enter the page only through `append` and `textContent`, so a model's output is never read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => html("p", { class: "note" }, text);
const swatch = (run) => html("span", { class: "swatch", style: `color: ${run.colour}; border-top-style: ${run.line}` });
const label = (run) => html("span", { title: run.folder }, swatch(run), run.name);

function table(headings, rows, attributes = {}) {
  const names = headings.map((heading) => heading.textContent ?? heading);
  const cell = (content, index) => html("td", { "data-heading": names[index] }, html("div", {}, content));
  const head = html("tr", {}, headings.map((heading) => html("th", {}, heading)));
  return html("table", attributes, head, rows.map((cells) => html("tr", {}, cells.map(cell))));
}

function number(value, digits = 3) {
  if (typeof value !== "number") return "none";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential();
  const looksWhole = size < 10 && !Number.isInteger(value) && Number.isInteger(Number(value.toPrecision(digits)));
  if (looksWhole && digits < 8) return number(value, digits + 1);
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

// A format for rewards, with enough decimals that no two of these look equal, and no fraction looks whole.
function formatFor(rewards) {
  const numbers = rewards.filter(Number.isFinite);
  const anchors = [...numbers, ...numbers.map(Math.round)];
  const count = (decimals) => new Set(anchors.map((value) => Number(value.toFixed(decimals)))).size;
  const decimals = [3, 4, 5, 6, 7, 8, 9].find((decimals) => count(decimals) === count(9));
  return (value) => (Number.isFinite(value) ? String(Number(value.toFixed(decimals))) : "none");
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const fromTo = (first, last) => [first, last].map(formatFor([first, last])).join(" → ");
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function duration(seconds) {
  const [unit, size] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${number(Number((seconds / size).toFixed(3)))} ${unit}`;
}

// The index of the value that is closest to `target`, in a rising list.
function nearest(values, target) {
  let [low, high] = [0, values.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (values[middle] <= target) low = middle;
    else high = middle;
  }
  return target - values[low] <= values[high] - target ? low : high;
}
