// Draws a run's state: the one stored in a report, or else the one that it polls from the dashboard's server. Names come
// from configs and environments, so they are only ever set as textContent.
const report = JSON.parse(document.getElementById("state").textContent);
const token = location.hash.slice(1);
const find = (selector, root = document) => root.querySelector(selector);
const POLL_MILLISECONDS = 400;
const IDLE = ["paused", "waiting", "stalled", "stopping", "ended", "offline"]; // no steps come, so there is no pace
let hasEnded = false;
let lastState = { run: "", warnings: [], findings: [], lessons: [], behaviors: [], latest_gifs: [] };

async function api(path, method = "GET") {
  const response = await fetch(`/api/${path}`, { method, headers: { "X-Token": token }, cache: "no-store" });
  if (!response.ok) throw new Error(response.status);
  return response;
}

function element(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

// Text is left alone while it stays the same, so that it can be selected and copied.
function showText(box, text = "") {
  if (box.textContent !== text) box.textContent = text;
  box.hidden = !text;
}

function showList(list, lines) {
  while (list.children.length > lines.length) list.lastChild.remove();
  lines.forEach((text, place) => showText(list.children[place] ?? list.appendChild(element("li")), text));
}

async function showImage(image, path) {
  const blob = await api(path).then((response) => response.blob()).catch(() => null);
  if (!blob) return; // the run has ended, or the file is gone
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
}

function shape(tag, attributes, textContent = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return Object.assign(made, { textContent });
}

const short = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });

// Returns about four round ticks, and a function from a value to its place on the axis, from 0 to 100.
function axis(values) {
  let [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5);
  const first = Math.ceil(low / gap);
  const ticks = Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
  return [ticks, (value) => (100 * (value - low)) / (high - low)];
}

// Each series has [x, y] `points`, a `tint`, a `kind` (line, dots or bars), and a `name` if there are several.
function draw(chart, series, lessons = []) {
  const all = series.flatMap(({ points }) => points);
  const hasBars = series[0].kind === "bars";
  const [xTicks, xOf] = axis([...all.map(([x]) => x), ...(hasBars ? [] : [0])]);
  const [yTicks, fromBottom] = axis([...all.map(([, y]) => y), ...(hasBars ? [0] : [])]);
  const yOf = (y) => 100 - fromBottom(y);
  const svg = shape("svg", {});
  for (const tick of yTicks) {
    const y = `${yOf(tick)}%`;
    svg.append(shape("line", { x2: "100%", y1: y, y2: y }), shape("text", { y, dx: -8, dy: 4, "text-anchor": "end" }, short(tick)));
  }
  for (const tick of xTicks) svg.append(shape("text", { x: `${xOf(tick)}%`, y: "100%", dy: 18, "text-anchor": "middle" }, short(tick)));
  for (const [step, number] of lessons) {
    const x = `${xOf(step)}%`;
    svg.append(shape("line", { class: "lesson", x1: x, x2: x, y2: "100%" }), shape("text", { class: "lesson", x, dx: 4, dy: 14 }, `lesson ${number + 1}`));
  }
  const plot = svg.appendChild(shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }));
  series.forEach(({ points, name, tint, kind = points.length > 1 ? "line" : "dots" }, place) => {
    const rest = { line: "", dots: "h0", bars: "V100" }[kind];
    const d = points.map(([x, y], index) => `${index && !rest ? "L" : "M"}${xOf(x)} ${yOf(y)}${rest}`).join("");
    plot.append(shape("path", { d, style: `stroke: var(--${tint})`, "stroke-width": rest ? 6 : 2 }));
    if (series.length > 1) svg.append(shape("text", { x: 70 * place, y: -8, style: `fill: var(--${tint})` }, name));
  });
  const readout = svg.appendChild(shape("text", { x: "100%", y: -8, "text-anchor": "end" }, chart.readout));
  chart.onpointermove = ({ clientX, clientY }) => {
    const box = svg.getBoundingClientRect();
    const distance = ([x, y]) => Math.hypot(box.x + (box.width * xOf(x)) / 100 - clientX, box.y + (box.height * yOf(y)) / 100 - clientY);
    const [nearest] = all.toSorted((one, other) => distance(one) - distance(other));
    readout.textContent = chart.readout = nearest ? `${short(nearest[1])} at ${short(nearest[0])}` : "";
  };
  chart.onpointerleave = () => (readout.textContent = chart.readout = "");
  chart.series = series;
  chart.parentElement.hidden = false;
  chart.replaceChildren(svg);
}

function drawCurves(section, { curves, distribution, lesson_starts }) {
  const chart = (name) => find(`[data-chart=${name}]`, section);
  const evaluations = curves.Evaluation ? [{ points: curves.Evaluation, name: "Evaluation", tint: "warn", kind: "dots" }] : [];
  draw(chart("reward"), [{ points: curves.Reward ?? [], name: "Training", tint: "good" }, ...evaluations], lesson_starts);
  if (curves.ELO) draw(chart("elo"), [{ points: curves.ELO, tint: "warn" }]);
  if (distribution) {
    const [returns, chances] = distribution;
    draw(chart("distribution"), [{ points: returns.map((x, index) => [x, chances[index]]), tint: "warn", kind: "bars" }]);
  }
  section.losses ??= new Map();
  for (const tag of Object.keys(curves).filter((tag) => tag.startsWith("Losses/"))) {
    if (!section.losses.has(tag)) {
      const card = find(".cards", section).appendChild(element("figure", "card"));
      card.append(element("figcaption", "", tag.slice("Losses/".length)), element("div", "chart"));
      section.losses.set(tag, card.lastChild);
    }
    draw(section.losses.get(tag), [{ points: curves[tag], tint: "accent" }]);
  }
}

function drawActions(box, { continuous = [], branches = [] }) {
  const bars = continuous.flatMap((value, index) => {
    const track = element("div", "track");
    const bar = track.appendChild(element("i"));
    Object.assign(bar.style, { left: `${50 + 50 * Math.min(value, 0)}%`, width: `${50 * Math.abs(value)}%` });
    return [element("span", "", `Action ${index}`), track, element("span", "", value.toFixed(2))];
  });
  const rows = branches.flatMap(({ chosen, allowed }, index) => {
    const choices = element("div", "choices");
    choices.append(...allowed.map((ok, choice) => element("i", choice === chosen ? "chosen" : ok ? "" : "masked", choice)));
    return [element("span", "", `Branch ${index}`), choices, element("span")];
  });
  box.replaceChildren(...bars, ...rows);
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (minutes < 90) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / (24 * 60))} days`;
}

function outlook({ seconds_left, may_end_sooner }, status) {
  if (!seconds_left || (IDLE.includes(status) && status !== "paused")) return {};
  const left = `${may_end_sooner ? "at most " : ""}${duration(seconds_left)}`;
  if (status === "paused") return { left };
  const format = seconds_left < 20 * 3600 ? { timeStyle: "short" } : { dateStyle: "medium" };
  const when = new Date(Date.now() + 1000 * seconds_left).toLocaleString([], format);
  return { left, when: `${may_end_sooner ? "by " : ""}${when}` };
}

async function drawBehavior(behavior, place, status) {
  const main = find("main");
  const section = main.children[place] ?? main.appendChild(find("#behavior").content.firstElementChild.cloneNode(true));
  const number = (value, digits) => value?.toLocaleString("en", { maximumFractionDigits: digits });
  find("h2", section).textContent = behavior.name;
  find(".trainer", section).textContent = [behavior.trainer, behavior.turn].filter(Boolean).join(", ");
  const { left, when } = outlook(behavior, status);
  const { step, score } = behavior.model ?? {};
  const reward = behavior.curves.Reward?.at(-1)[1] ?? undefined;
  const figures = {
    reward: (Math.abs(reward) < 0.1 ? String(Number(reward.toPrecision(3))) : number(reward, 2)) ?? "–",
    model: behavior.model ? `${score === null ? "not evaluated" : Number(score.toPrecision(4))}, step ${number(step)}` : undefined,
    elo: number(behavior.curves.ELO?.at(-1)[1], 0),
    steps: number(behavior.steps) + (behavior.max_steps === null ? "" : ` of ${number(behavior.max_steps)}`),
    pace: IDLE.includes(status) ? undefined : number(behavior.pace, 0),
    left,
    when,
  };
  for (const [name, text] of Object.entries(figures)) {
    find(`dd.${name}`, section).textContent = text;
    find(`dd.${name}`, section).parentElement.hidden = text === undefined;
  }
  Object.assign(find("progress", section), { max: Math.max(behavior.max_steps, 1), value: behavior.max_steps === null ? 0 : behavior.steps });
  section.classList.toggle("finished", behavior.seconds_left === 0);
  showText(find(".end", section), ["ended", "offline"].includes(status) && behavior.seconds_left !== 0 ? "" : behavior.end);
  drawCurves(section, behavior);
  drawActions(find(".actions", section), behavior);
  find(".agent img", section).hidden = !behavior.has_frame;
  const excuse = behavior.branches ? "No frame: this environment has no camera or rendering." : "No decision seen yet.";
  showText(find(".no-frame", section), behavior.has_frame ? "" : excuse);
  if (behavior.has_frame) await showImage(find(".agent img", section), `frame/${place}`);
}

async function showGif([number, caption], place) {
  const card = find("#gifs").children[place] ?? find("#gifs").appendChild(element("figure", "card"));
  if (card.number === number) return;
  card.number = number;
  card.replaceChildren(element("figcaption", "", caption), Object.assign(element("img"), { alt: `A GIF of ${caption}` }));
  await showImage(card.lastChild, `gif/${number}`);
}

function showExplanation({ title, tables, plots }) {
  const section = find("#explanations").appendChild(element("section"));
  section.append(element("h2", "", title));
  for (const { caption, rows } of tables) {
    const table = element("table");
    rows.forEach((row, index) => table.insertRow().append(...row.map((text) => element(index ? "td" : "th", "", text))));
    section.appendChild(element("figure", "card")).append(element("figcaption", "", caption.trim()), table);
  }
  section.append(...plots.map((src) => Object.assign(element("img"), { src, alt: "A plot of one of the worst episodes" })));
}

function showButtons({ status, jobs = [], wants_pause = false }) {
  const isOver = ["stopping", "ended", "offline"].includes(status);
  const underWay = { evaluating: "evaluate", recording: "gif" }[status];
  for (const button of document.querySelectorAll("button")) {
    const command = button.dataset.command;
    const isPending = !isOver && (jobs.includes(command) || command === underWay);
    button.classList.toggle("pending", isPending);
    button.disabled = isOver || isPending || (status === "waiting" && command !== "stop");
  }
  find("[data-command=pause]").hidden = wants_pause;
  find("[data-command=continue]").hidden = !wants_pause;
}

function showStatus(state) {
  const { status, activity, successes = [], errors = [] } = state;
  const ending = errors.length ? "failed" : state.is_finished ? "finished" : "stopped";
  const word = status === "ended" ? ending : status;
  Object.assign(find("#status"), { textContent: word, className: word, hidden: report && !state.behaviors.length });
  showText(find("#notice"), successes.join("\n"));
  showText(find("#next"), state.next_steps);
  showText(find("#error"), errors.join("\n"));
  const waits = {
    waiting: "Waiting for the environment.",
    stalled: `No step for ${duration(state.seconds_stalled)}. The environment does not answer, or an update is that slow.`,
    stopping: "Saving, and closing the environments.",
  };
  const doing = waits[status] ?? activity?.text;
  showText(find("#activity span"), doing);
  find("#activity").hidden = !doing;
  find("#activity button").hidden = !activity;
  if (activity?.of) find("#activity progress").value = activity.done / activity.of;
  else find("#activity progress").removeAttribute("value");
  showButtons(state);
}

async function show(state) {
  if (hasEnded) return;
  hasEnded = state.status === "ended";
  lastState = state;
  find("#run").textContent = state.run;
  showStatus(state);
  document.title = `${state.run} · ${find("#status").textContent} · rltrain`;
  showList(find("#warnings"), state.warnings.toReversed());
  showList(find("#findings"), state.findings.map(({ behavior, message }) => (behavior ? `${behavior}: ${message}` : message)));
  showList(find("#lessons"), state.lessons);
  const behaviors = state.behaviors.map((behavior, place) => drawBehavior(behavior, place, state.status));
  await Promise.all([...behaviors, ...state.latest_gifs.map(showGif)]);
}

async function fetchState(path) {
  try {
    return await (await api(path)).json();
  } catch (error) {
    const cures = { 403: "Open the whole URL that the run printed, with the part after #." };
    const cure = cures[error.message] ?? "The run does not answer. Its terminal says how it ended.";
    await show({ ...lastState, status: "offline", activity: null, successes: [], errors: [cure] });
  }
}

async function keepShowing(path, { rests }) {
  while (!hasEnded) {
    const state = await fetchState(path);
    if (state) await show(state);
    if (rests || !state) await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", (event) => {
    if (event.detail > 1) return; // the second click of a double click
    button.disabled = true;
    api(button.dataset.command, "POST").catch(() => {}); // the next poll says that the run is gone
  });
}
if (report) {
  document.body.className = "report";
  show({ ...lastState, ...report });
  report.explanations?.forEach(showExplanation);
} else {
  addEventListener("hashchange", () => location.reload());
  keepShowing("state", { rests: true });
  keepShowing("ending", { rests: false }); // a hidden tab's timers may fire only once a minute, so one request waits for the end
}
