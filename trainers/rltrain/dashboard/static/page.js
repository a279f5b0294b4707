// Polls the run's state and draws it. Names come from configs and environments, so they are only
// ever set as textContent, and never passed to Plotly, which would read tags in them.
const token = location.hash.slice(1);
const style = getComputedStyle(document.documentElement);
const color = (name) => style.getPropertyValue(`--${name}`);
const find = (selector, root = document) => root.querySelector(selector);
const POLL_MILLISECONDS = 400;
let gifsShown = 0;

async function api(path, method = "GET") {
  const response = await fetch(`/api/${path}`, { method, headers: { "X-Token": token }, cache: "no-store" });
  if (!response.ok) throw new Error(response.status);
  return response;
}

function element(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

async function showImage(image, path) {
  const [blob, previous] = [await (await api(path)).blob(), image.src];
  image.src = URL.createObjectURL(blob);
  URL.revokeObjectURL(previous);
}

function draw(chart, traces, xFormat = "~s") {
  const axis = { gridcolor: color("line"), zerolinecolor: color("line"), automargin: true, fixedrange: true };
  const layout = {
    margin: { l: 8, r: 8, t: 4, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: color("dim"), family: "system-ui, sans-serif", size: 12 },
    xaxis: { ...axis, tickformat: xFormat, showgrid: false },
    yaxis: { ...axis },
    showlegend: traces.length > 1,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
  };
  chart.parentElement.hidden = false;
  Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true });
}

function line(points = [], name, tint, mode = "lines") {
  return { x: points.map((p) => p[0]), y: points.map((p) => p[1]), name, mode, line: { color: color(tint), width: 2 } };
}

function drawCurves(section, { curves, distribution }) {
  const chart = (name) => find(`[data-chart=${name}]`, section);
  const evaluations = curves.Evaluation ? [line(curves.Evaluation, "Evaluation", "warn", "markers")] : [];
  draw(chart("reward"), [line(curves.Reward, "Training", "good"), ...evaluations]);
  if (curves.ELO) draw(chart("elo"), [line(curves.ELO, "ELO", "warn")]);
  if (distribution) {
    const [x, y] = distribution;
    draw(chart("distribution"), [{ x, y, type: "bar", marker: { color: color("warn") } }], "");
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

async function drawBehavior(behavior, place) {
  const main = find("main");
  const section = main.children[place] ?? main.appendChild(find("#behavior").content.firstElementChild.cloneNode(true));
  const number = (value, digits) => value?.toLocaleString("en", { maximumFractionDigits: digits });
  find("h2", section).textContent = behavior.name;
  find(".trainer", section).textContent = behavior.trainer;
  const figures = {
    reward: number(behavior.curves.Reward?.at(-1)[1], 2) ?? "–",
    best: number(behavior.best, 2),
    elo: number(behavior.curves.ELO?.at(-1)[1], 0),
    steps: `${number(behavior.steps)} of ${number(behavior.max_steps)}`,
    pace: number(behavior.pace, 0),
  };
  for (const [name, text] of Object.entries(figures)) {
    find(`dd.${name}`, section).textContent = text;
    find(`dd.${name}`, section).parentElement.hidden = text === undefined;
  }
  Object.assign(find("progress", section), { max: Math.max(behavior.max_steps, 1), value: behavior.steps });
  drawCurves(section, behavior);
  drawActions(find(".actions", section), behavior);
  find(".agent img", section).hidden = !behavior.has_frame;
  find(".no-frame", section).hidden = behavior.has_frame;
  if (behavior.has_frame) await showImage(find(".agent img", section), `frame/${place}`);
}

function showStatus(status, notice) {
  Object.assign(find("#status"), { textContent: status, className: status });
  Object.assign(find("#notice"), { textContent: notice, hidden: !notice });
  find("[data-command=pause]").hidden = status === "paused";
  find("[data-command=continue]").hidden = status !== "paused";
  for (const button of document.querySelectorAll("button")) button.disabled = !["training", "paused"].includes(status);
}

async function poll() {
  try {
    const state = await (await api("state")).json();
    find("#run").textContent = state.run;
    document.title = `${state.run} · rltrain`;
    const notices = { waiting: "Waiting for the environment.", ended: "The run has ended. The terminal says what was saved." };
    showStatus(state.status, notices[state.status] ?? state.notice);
    find("#lessons").replaceChildren(...state.lessons.map((lesson) => element("li", "", lesson)));
    await Promise.all(state.behaviors.map(drawBehavior));
    if (state.gifs > gifsShown) {
      await showImage(find("#gif img"), `gif/${(gifsShown = state.gifs) - 1}`);
      find("#gif").hidden = false;
    }
    if (state.status === "ended") return;
  } catch (error) {
    const cure = error.message === "403" ? "Open the whole URL that the run printed, with the part after #." : "The run does not answer.";
    showStatus("offline", cure);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", () => api(button.dataset.command, "POST"));
}
addEventListener("hashchange", () => location.reload());
poll();
