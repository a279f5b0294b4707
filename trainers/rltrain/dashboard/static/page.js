// Polls the run's state and draws it. Names come from configs and environments, so they are only
// ever set as textContent, and never passed to Plotly, which would read tags in them.
const token = location.hash.slice(1);
const style = getComputedStyle(document.documentElement);
const color = (name) => style.getPropertyValue(`--${name}`);
const find = (selector, root = document) => root.querySelector(selector);
const POLL_MILLISECONDS = 400;
const STEPS_AXIS = { tickformat: "~s", rangemode: "tozero" };
const plotlyLoaded = new Promise((resolve) => addEventListener("load", resolve));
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

function draw(chart, traces, xAxis = STEPS_AXIS, shapes = []) {
  const axis = { gridcolor: color("line"), zerolinecolor: color("line"), automargin: true, fixedrange: true };
  const layout = {
    margin: { l: 8, r: 8, t: 4, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: color("dim"), family: "system-ui, sans-serif", size: 12 },
    xaxis: { ...axis, ...xAxis, showgrid: false },
    yaxis: { ...axis },
    shapes,
    showlegend: traces.length > 1,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
  };
  chart.parentElement.hidden = false;
  Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true });
}

function line(points = [], name, tint, mode = points.length > 1 ? "lines" : "markers") {
  return { x: points.map((p) => p[0]), y: points.map((p) => p[1]), name, mode, line: { color: color(tint), width: 2 } };
}

function lessonMark([step, number]) {
  const label = { text: `lesson ${number + 1}`, textposition: "start", xanchor: "left", yanchor: "top" };
  const line = { color: color("dim"), width: 1, dash: "dot" };
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, label };
}

function drawCurves(section, { curves, distribution, lesson_starts }) {
  const chart = (name) => find(`[data-chart=${name}]`, section);
  const evaluations = curves.Evaluation ? [line(curves.Evaluation, "Evaluation", "warn", "markers")] : [];
  draw(chart("reward"), [line(curves.Reward, "Training", "good"), ...evaluations], STEPS_AXIS, lesson_starts.map(lessonMark));
  if (curves.ELO) draw(chart("elo"), [line(curves.ELO, "ELO", "warn")]);
  if (distribution) {
    const [x, y] = distribution;
    draw(chart("distribution"), [{ x, y, type: "bar", marker: { color: color("warn") } }], {});
  }
  section.losses ??= new Map();
  for (const tag of Object.keys(curves).filter((tag) => tag.startsWith("Losses/"))) {
    if (!section.losses.has(tag)) {
      const card = find(".cards", section).appendChild(element("figure", "card"));
      card.append(element("figcaption", "", tag.slice("Losses/".length)), element("div", "chart"));
      section.losses.set(tag, card.lastChild);
    }
    draw(section.losses.get(tag), [line(curves[tag], "Loss", "accent")]);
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
    steps: `${number(behavior.steps)} of ${number(behavior.max_steps)}`,
    pace: IDLE.includes(status) ? undefined : number(behavior.pace, 0),
    left,
    when,
  };
  for (const [name, text] of Object.entries(figures)) {
    find(`dd.${name}`, section).textContent = text;
    find(`dd.${name}`, section).parentElement.hidden = text === undefined;
  }
  Object.assign(find("progress", section), { max: Math.max(behavior.max_steps, 1), value: behavior.steps });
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
  Object.assign(find("#status"), { textContent: word, className: word });
  showText(find("#notice"), successes.join("\n"));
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
  await plotlyLoaded;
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
addEventListener("hashchange", () => location.reload());
keepShowing("state", { rests: true });
keepShowing("ending", { rests: false }); // a hidden tab's timers may fire only once a minute, so one request waits for the end
