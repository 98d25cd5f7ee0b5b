"use strict";
// Draws the charts. The type charts in page.go describes the data, whose texts
// only ever reach the page through textContent.
const data = JSON.parse(document.getElementById("charts").textContent);
const ranks = data.Hosts.length, blamed = new Set(data.Blamed), tip = document.getElementById("tip");
const INK = "#596273", RULE = "#dde1e8", RED = "#c62f2f", ABSENT = "#e4e6ea";
const MARGIN = 46;

const named = rank => `rank ${rank} (${data.Hosts[rank]})`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function scaled(value, units, digits = 3) {
  let i = 0;
  for (; Math.abs(value) >= 999.5 && i < units.length - 1; i++) value /= 1000;
  return `${Number(value.toPrecision(digits))} ${units[i]}`;
}
const duration = ns => scaled(ns, ["ns", "µs", "ms", "s"]);
const size = bytes => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);

// roundStep returns the least of 1, 2, 5, 10 and so on that is not below least.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find(factor => power * factor >= least);
}

// chart keeps a section's canvas drawn. height gives its height for a width, and
// draw returns a function that describes a point.
function chart(id, height, draw) {
  const canvas = document.querySelector(`#${id} canvas`);
  if (!canvas) return null;
  let describe;
  const redraw = () => {
    const width = canvas.clientWidth, pen = canvas.getContext("2d");
    canvas.style.height = `${height(width)}px`;
    canvas.width = width * devicePixelRatio;
    canvas.height = height(width) * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    describe = draw(pen, width, height(width));
    canvas.dataset.drawn = id;
  };
  canvas.addEventListener("pointermove", event => {
    tip.textContent = describe(event.offsetX, event.offsetY) || "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${clamp(event.clientY + 14, 0, innerHeight - tip.offsetHeight)}px`;
  });
  canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
  addEventListener("resize", redraw);
  redraw();
  return { canvas, redraw };
}

function write(pen, text, x, y, align, colour = INK) {
  pen.textAlign = align;
  pen.fillStyle = colour;
  pen.fillText(text, x, y);
}

function box(pen, colour, x, y, width, height) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

// labelRanks calls put for as many ranks as have room, the blamed ones first.
function labelRanks(pitch, room, put) {
  const every = 2 ** Math.max(Math.ceil(Math.log2(room / pitch)), 0), taken = [];
  const regular = data.Hosts.map((_, rank) => rank).filter(rank => rank % every === 0);
  for (const rank of [...blamed, ...regular]) {
    if (taken.some(other => Math.abs(other - rank) * pitch < room)) continue;
    taken.push(rank);
    put(rank, (rank + 0.5) * pitch, blamed.has(rank) ? RED : INK);
  }
}

const nodeStarts = data.Nodes.map((_, rank) => rank).filter(rank => rank > 0 && data.Nodes[rank] !== data.Nodes[rank - 1]);

function timeline() {
  const colours = { plan: "#8a6fc2", dispatch: "#2f6fc0", combine: "#1f9583", waiting: "#f3c57a", "between calls": "#fff" };
  for (const [label, colour] of Object.entries(colours)) {
    const item = document.querySelector(".legend").appendChild(document.createElement("span"));
    item.appendChild(document.createElement("i")).style.background = colour;
    item.append(label);
  }
  const colourOf = (data.Labels || []).map(label => label.includes(" wait") ? colours.waiting : colours[label.split(" ")[0]] || INK);
  const rows = data.Timeline.map(flat => flat && Array.from({ length: flat.length / 5 }, (_, i) => {
    const [label, round, begin, length, last] = flat.slice(5 * i, 5 * i + 5);
    return { label, round, begin, length, last };
  }));
  let first = Infinity, end = 1;
  for (const row of rows.filter(row => row?.length)) {
    first = Math.min(first, row[0].begin);
    end = row.reduce((most, step) => Math.max(most, step.begin + step.length), end);
  }
  first = Math.min(first, end - 1);
  // The first view has about a dozen rounds of the longest row.
  const fullest = rows.reduce((most, row) => row?.length > most.length ? row : most, []);
  let from = fullest.length > 48 ? fullest.at(-48).begin : first, span = Math.max(end - from, 1);
  const pitch = clamp(Math.floor(640 / ranks), 2, 22), top = 20;

  const view = chart("timeline", () => top + pitch * ranks + 6, (pen, width) => {
    const room = width - MARGIN, x = ns => MARGIN + (ns - from) / span * room, gap = pitch > 8 ? 3 : pitch > 3 ? 1 : 0;
    const step = roundStep(span / (room / 110));
    for (let at = Math.ceil(from / step) * step; x(at) < width - 30; at += step) {
      box(pen, RULE, x(at), top - 4, 1, pitch * ranks + 4);
      write(pen, scaled(at, ["ns", "µs", "ms", "s"], 10), x(at), 7, "center");
    }
    rows.forEach((row, rank) => {
      const y = top + rank * pitch;
      if (!row) box(pen, ABSENT, MARGIN, y, room, pitch - gap);
      if (!row && pitch > 12) write(pen, "no trace", MARGIN + 6, y + (pitch - gap) / 2, "left");
      // A short step keeps a pixel, so the waits go first.
      for (const waits of [true, false]) {
        for (const s of row || []) {
          if (s.begin + s.length < from || s.begin > from + span || (colourOf[s.label] === colours.waiting) !== waits) continue;
          const left = Math.max(x(s.begin), MARGIN);
          box(pen, colourOf[s.label], left, y, Math.max(x(s.begin + s.length) - left, waits ? 0 : 1), pitch - gap);
        }
      }
      if (blamed.has(rank)) box(pen, RED, MARGIN - 5, y, 4, pitch - gap);
    });
    labelRanks(pitch, 12, (rank, at, colour) => write(pen, rank, MARGIN - 9, top + at - gap / 2, "right", colour));
    return (px, py) => {
      const rank = Math.floor((py - top) / pitch), ns = from + (px - MARGIN) / room * span, near = 2 * span / room;
      if (rank < 0 || rank >= ranks) return "";
      const under = (rows[rank] || []).filter(s => s.begin - near <= ns && ns <= s.begin + s.length + near);
      const s = under.sort((a, b) => a.length - b.length)[0];
      if (!s) return named(rank);
      return `${named(rank)}\nround ${s.round}: ${data.Labels[s.label]}, ${duration(s.length)}` + (s.last < 0 ? "" : `\nlast to arrive: ${named(s.last)}`);
    };
  });

  const show = (middle, length) => {
    span = clamp(length, Math.min(1000, end - first), end - first);
    from = clamp(middle - span / 2, first, end - span);
    view.redraw();
  };
  for (const button of document.querySelectorAll("#timeline button")) {
    button.addEventListener("click", () => show(from + span * (0.5 + Number(button.dataset.move || 0)), span * Number(button.dataset.zoom || 1)));
  }
  view.canvas.addEventListener("pointermove", event => {
    if (event.buttons === 1) show(from + span / 2 - event.movementX / (view.canvas.clientWidth - MARGIN) * span, span);
  });
}

// matrix draws a value for each pair of ranks. With slowIsDark, the darkest cell
// has the least value, on a scale of ratios, and 0 is no value.
function matrix(id, rows, { across, down, hue, format, say, slowIsDark }) {
  if (!rows) return;
  const values = rows.flatMap(row => row || []).filter(value => value > 0);
  const most = values.reduce((a, b) => Math.max(a, b), 1), least = Math.min(values.reduce((a, b) => Math.min(a, b), most), most / 10);
  const depth = value => slowIsDark ? 0.1 + 0.9 * Math.log(most / value) / Math.log(most / least) : value / most;
  const shade = share => `hsl(${hue} 72% ${97 - 67 * share}%)`;
  const top = 34, side = width => Math.min(width - MARGIN - 8, ranks * 44);
  chart(id, width => top + side(width) + 30, (pen, width) => {
    const whole = side(width), pitch = whole / ranks, edge = i => Math.round(i * pitch), gap = pitch > 10 ? 1 : 0;
    rows.forEach((row, i) => {
      if (!row) box(pen, ABSENT, MARGIN, top + edge(i), whole, Math.max(edge(i + 1) - edge(i), 1));
      row?.forEach((value, j) => {
        if (value > 0) box(pen, shade(depth(value)), MARGIN + edge(j), top + edge(i), Math.max(edge(j + 1) - edge(j) - gap, 1), Math.max(edge(i + 1) - edge(i) - gap, 1));
      });
    });
    for (const rank of nodeStarts.length * 12 < whole ? nodeStarts : []) {
      box(pen, "#1c233022", MARGIN + edge(rank) - 1, top, 1, whole);
      box(pen, "#1c233022", MARGIN, top + edge(rank) - 1, whole, 1);
    }
    pen.strokeStyle = RULE;
    pen.strokeRect(MARGIN - 0.5, top - 0.5, whole + 1, whole + 1);
    labelRanks(pitch, 12, (rank, at, colour) => write(pen, rank, MARGIN - 5, top + at, "right", colour));
    labelRanks(pitch, 26, (rank, at, colour) => write(pen, rank, MARGIN + at, top - 8, "center", colour));
    write(pen, across, MARGIN + whole / 2, 7, "center");
    const key = top + whole + 12;
    for (let i = 0; i < 80; i++) box(pen, shade(i / 79), MARGIN + 60 + i, key, 1, 10);
    write(pen, slowIsDark ? format(most) : "0", MARGIN + 55, key + 5, "right");
    write(pen, format(slowIsDark ? least : most), MARGIN + 145, key + 5, "left");
    pen.rotate(-Math.PI / 2);
    write(pen, down, -top - whole / 2, 7, "center");
    return (x, y) => {
      const i = Math.floor((y - top) / pitch), j = Math.floor((x - MARGIN) / pitch);
      if (i < 0 || j < 0 || i >= ranks || j >= ranks) return "";
      return !rows[i] ? `${named(i)} has no trace` : rows[i][j] > 0 ? say(named(i), named(j), format(rows[i][j])) : "";
    };
  });
}

function experts() {
  const rows = data.Experts || [], hot = new Set(data.Hot), most = rows.reduce((a, b) => Math.max(a, b), 1);
  const owner = expert => Math.floor(((expert + 1) * ranks - 1) / rows.length);
  chart("experts", () => 300, (pen, width, height) => {
    const floor = height - 34, pitch = (width - MARGIN - 8) / rows.length, y = value => floor - value / most * (floor - 10);
    for (let step = roundStep(most / 6), at = 0; at <= most; at += step) {
      box(pen, RULE, MARGIN, y(at), width - MARGIN - 8, 1);
      write(pen, at, MARGIN - 5, y(at), "right");
    }
    const draw = (expert, colour, least) => {
      const peak = rows[expert] < 0 ? 10 : y(rows[expert]);
      box(pen, colour, MARGIN + expert * pitch, peak, Math.max(pitch > 4 ? pitch - 1 : pitch, least), floor - peak);
    };
    rows.forEach((value, expert) => draw(expert, value < 0 ? ABSENT : owner(expert) % 2 ? "#a9c2e4" : "#6f98cf", 0.5));
    hot.forEach(expert => draw(expert, RED, 2));
    box(pen, "#1c2330", MARGIN, y(data.Mean), width - MARGIN - 8, 1);
    for (let step = roundStep(44 / pitch), at = 0; at < rows.length; at += step) write(pen, at, MARGIN + (at + 0.5) * pitch, floor + 10, "center");
    write(pen, "expert; the black line is the mean", (MARGIN + width) / 2, floor + 26, "center");
    return x => {
      const expert = Math.floor((x - MARGIN) / pitch);
      if (!(expert in rows)) return "";
      return `expert ${expert} on ${named(owner(expert))}\n` + (rows[expert] < 0 ? "not recorded" : `${rows[expert].toFixed(1)} rows`);
    };
  });
}

timeline();
matrix("waits", data.Waits, { across: "last to arrive", down: "waiting rank", hue: 24, format: duration, say: (a, b, time) => `${a}\nwaited ${time} for\n${b}` });
matrix("rails", data.Rates, { across: "receiver", down: "sender", hue: 275, format: rate => `${size(rate)}/s`, say: (a, b, rate) => `${a}\nto ${b}\n${rate}`, slowIsDark: true });
experts();
matrix("bytes", data.Received, { across: "source", down: "receiver", hue: 213, format: size, say: (a, b, bytes) => `${a}\nreceived ${bytes} from\n${b}` });
