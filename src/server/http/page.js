"use strict";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 5000;
const SAMPLES = 60;
const SUBSCRIPTIONS_MAX = 50;
const READERS_MAX = 5;
const DRIFTED_MAX = 10;
const COPIES_MAX = 8;
// From best to worst.
const TONES = {
  idle: "quiet", standby: "quiet", streaming: "good", starting: "slow", catching_up: "slow",
  stalled: "bad", retrying: "bad", stopped: "bad",
};
const CLIENT_KINDS = { replica: "replica", binlog: "binlog client", canal: "Canal client" };
const SVG_TAGS = ["svg", "path", "polyline", "rect"];

const byId = (id) => document.getElementById(id);
let report = null;
let outage = null;
let trends = new Map();

// Strings become text nodes, so no name is ever read as markup.
function make(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// Changes only what differs, so that a selection and the animations survive each update.
function update(parent, wanted) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(node);
    if (old.nodeName !== node.nodeName) return old.replaceWith(node);
    if (old.nodeType === Node.TEXT_NODE) return old.data === node.data || (old.data = node.data);
    for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    update(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function size(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  while (value >= 999.5 && units.length > 1) {
    value /= 1024;
    units.shift();
  }
  return `${value.toFixed(units[0] !== "B" && value < 9.95 ? 1 : 0)} ${units[0]}`;
}

function span(seconds) {
  const [length, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([it]) => seconds >= 2 * it) ?? [1, "s"];
  return `${Math.floor(Math.max(seconds, 0) / length)} ${unit}`;
}

const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const counted = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;
const ago = (time) => `${span(report.taken_at - time)} ago`;
const words = (state) => state.replace("_", " ");
const pill = (tone, text) => make(`span.pill.${tone}`, {}, text);
const worstFirst = (a, b) => {
  const order = Object.keys(TONES);
  return order.indexOf(b.state) - order.indexOf(a.state) || (b.lag.bytes ?? 0) - (a.lag.bytes ?? 0);
};

function lag({ lag: { bytes, seconds } }) {
  const known = [seconds !== null && span(seconds), bytes !== null && size(bytes)].filter(Boolean);
  if (!bytes && !seconds) return known.length ? "none" : "–";
  return make(seconds > 10 ? "span.behind" : "span", {}, known.join(" · "));
}

function latency({ latency: { recent } }) {
  if (!recent) return "–";
  return recent.p99 < 1 ? `${Number((recent.p99 * 1000).toPrecision(2))} ms` : `${amount(recent.p99)} s`;
}

function problem({ last_error: error }) {
  if (!error) return null;
  const text = error.resolved ? `Last error, ${ago(error.at)}, resolved: ${error.message}` : error.message;
  return make(`p.problem.${error.resolved ? "quiet" : "bad"}`, {}, text);
}

const wait = ({ waiting }) => waiting
  && make("p.problem.slow", {}, `Waiting ${span(report.taken_at - waiting.since)} for ${waiting.reason}`);
const driftedTables = ({ sink }) => sink?.drifted_tables ?? [];

function drift(subscription) {
  const all = driftedTables(subscription);
  const line = (it) => make("p.problem.bad", {}, `The copy of ${it.table} may have drifted, ${ago(it.at)}: ${it.cause}`);
  return [
    ...all.slice(0, DRIFTED_MAX).map(line),
    all.length > DRIFTED_MAX && make("p.faint", {}, `and ${all.length - DRIFTED_MAX} more; binrelay status lists them`),
  ];
}

function trend(key) {
  const values = trends.get(key);
  const peak = Math.max(...values, 1);
  const step = 100 / Math.max(values.length - 1, 9);
  const points = values.map((it, index) => [100 - step * (values.length - 1 - index), 30 - (26 * it) / peak]);
  const label = `Bytes a second over the last ${values.length} s`;
  return make("svg.trend", { viewBox: "0 0 100 30", preserveAspectRatio: "none", role: "img", "aria-label": label },
    make("path", { d: `M${points[0][0]},30 L${points.join(" ")} V30 Z` }),
    make("polyline", { points: points.join(" ") }));
}

const facts = (pairs) => make("dl.facts", {}, Object.entries(pairs).flatMap(
  ([name, value]) => [make("dt", {}, name), make("dd", {}, value ?? "–")]));

function card(kind, flow, note, ...body) {
  const tone = TONES[flow.state];
  const wire = flow.rates.bytes > 0 && tone !== "bad" ? `${tone}.moving` : tone;
  return make(`article.card.${kind}.${tone}`, { "data-name": flow.name, "data-wire": wire },
    make("div.title", {}, make("h3", {}, flow.name), note && make("small", {}, note), pill(tone, words(flow.state))),
    ...body);
}

function sourceCard(source) {
  return card("source", source, null,
    make("p.faint", {}, source.address),
    make("p", {}, make("span.figure", {}, amount(source.rates.transactions)), make("small", {}, " transactions/s")),
    trend(`source ${source.name}`),
    facts({
      Receiving: `${size(source.rates.bytes)}/s`,
      Lag: lag(source),
      "Last heard": source.last_progress_at && ago(source.last_progress_at),
      Version: source.server_version,
    }),
    wait(source),
    problem(source));
}

function logCard(source) {
  const { log } = source;
  const [, file, offset] = source.position?.match(/(.*):(.*)/) ?? [];
  const share = Math.min(100, (100 * log.bytes) / Math.max(log.bytes_max, 1));
  return make(log.error ? "article.card.log.bad" : "article.card.log", {},
    make("p.figure", {}, size(log.bytes)),
    make("svg.fill", {}, make("rect", { width: `${log.bytes ? Math.max(share, 1.5) : 0}%`, height: "100%" })),
    make("p.faint", {}, `of ${size(log.bytes_max)}, in ${counted(log.files, "file")}`),
    facts({ First: log.first_file, Last: file, Offset: offset, Latency: latency(source) }),
    log.error && make("p.problem.bad", {}, log.error.message));
}

// The sink, the clients, and the cursors of Canal clients that are disconnected.
function readers({ sink, clients, cursors }) {
  const present = new Set(["sink", ...clients.filter((it) => it.kind === "canal").map((it) => `canal-${it.name}`)]);
  return [
    ...(sink ? [{ ...sink, title: `${sink.kind} sink`, note: setAside(sink) }] : []),
    ...clients.map((it) => ({ ...it, title: `${CLIENT_KINDS[it.kind]} ${it.name}`, note: it.address })),
    ...cursors.filter((it) => !present.has(it.name)).map((it) => ({ ...it, title: `cursor ${it.name}`, note: "" })),
  ];
}

function setAside({ skipped_rows: skipped, dead_lettered_rows: dead }) {
  return [skipped && `${amount(skipped)} skipped`, dead && counted(dead, "dead letter")].filter(Boolean).join(", ");
}

function readerTable(all) {
  const shown = all.length > READERS_MAX ? [...all].sort(worstFirst).slice(0, READERS_MAX) : all;
  const row = (it) => make(`tr.${TONES[it.state]}`, {},
    make("td", { title: `${it.title} ${it.note}` }, `${it.title} `, make("small", {}, it.note)),
    make("td", {}, words(it.state)),
    make("td", { title: it.position ?? "" }, it.position),
    make("td", {}, it.lag.bytes || it.lag.seconds ? lag(it) : it.lag.bytes === 0 && "up to date"));
  return [
    all.length > 0 && make("table", {}, shown.map(row)),
    all.length > shown.length && make("p.faint", {}, `and ${all.length - shown.length} more, in no worse a state`),
  ];
}

function snapshot(copy) {
  const rows = (it) => (it.estimated_rows > it.rows ? `${amount(it.rows)} of about ${amount(it.estimated_rows)} rows` : counted(it.rows, "row"));
  const pace = (it) => [it.rows_per_second > 0 && `${amount(it.rows_per_second)}/s`, it.seconds_left > 0 && `${span(it.seconds_left)} left`]
    .filter(Boolean).join(", ");
  const title = make("p.faint", {}, [`Snapshot for ${copy.cursor}: ${copy.state}`,
    `${copy.tables_done} of ${counted(copy.tables_total, "table")}`, rows(copy), pace(copy)].filter(Boolean).join(", "));
  if (copy.state === "done") return [title];
  const first = Math.max(Math.min(copy.tables.findIndex((it) => it.state !== "done"), copy.tables.length - COPIES_MAX), 0);
  const row = (it) => make(it.state === "waiting" ? "tr.quiet" : "tr.good", {},
    make("td", { title: it.table }, it.table), make("td", {}, it.state), make("td", {}, rows(it)), make("td", {}, pace(it)));
  return [
    title,
    make("svg.fill", {}, make("rect", { width: `${(100 * copy.rows) / Math.max(copy.estimated_rows, 1)}%`, height: "100%" })),
    make("table", {}, copy.tables.slice(first, first + COPIES_MAX).map(row)),
    wait(copy),
    copy.error && make("p.problem.bad", {}, copy.error.message),
  ];
}

function leader({ is_standby: isStandby, leader: it }) {
  if (!isStandby) return null;
  if (!it) return make("p.problem.slow", {}, "No relay leads it");
  return [make("p.faint", {}, `Standing by for ${it.relay}, where it is ${words(it.state)}`), problem(it)];
}

function relays({ cluster }) {
  if (!cluster) return [];
  const names = (all) => (all.length > READERS_MAX ? counted(all.length, "subscription") : all.join(", ") || "nothing");
  const isLink = (it) => it.address !== cluster.relay && /^https?:\/\//.test(it.page);
  const row = (it) => make(it.is_healthy ? "tr.good" : "tr.bad", {},
    make("td", {}, isLink(it) ? make("a", { href: it.page }, it.address) : it.address,
      it.address === cluster.relay && make("small", {}, " this relay")),
    make("td", {}, it.is_healthy ? "healthy" : "not healthy"),
    make("td", { title: it.leads.join(", ") }, `leads ${names(it.leads)}`),
    make("td", { title: it.stands_by_for.join(", ") }, `stands by for ${names(it.stands_by_for)}`));
  return [make("h2", {}, "Cluster"), make("article.card", {}, make("table", {}, cluster.relays.map(row)),
    cluster.error && make("p.problem.bad", {}, cluster.error.message))];
}

function subscriptionCard(subscription) {
  const { rates, clients, sink } = subscription;
  const figure = (name, value) => make("div", {}, make("dt", {}, name), make("dd", {}, value));
  const note = sink ? `to ${sink.kind}` : clients.length ? counted(clients.length, "client") : "no clients";
  const all = readers(subscription);
  return card("subscription", subscription, note,
    all.length > 0 && make("dl.figures", {},
      rates.rows > 0 ? figure("Rows/s", amount(rates.rows)) : figure("Transactions/s", amount(rates.transactions)),
      figure("Sending", `${size(rates.bytes)}/s`),
      figure("Lag", lag(subscription)),
      figure("Latency, p99", latency(subscription)),
      trend(`subscription ${subscription.name}`)),
    readerTable(all),
    leader(subscription),
    subscription.snapshots.flatMap(snapshot),
    wait(subscription),
    problem(subscription),
    drift(subscription),
    subscription.warnings.map((text) => make("p.problem.slow", {}, text)));
}

function pipeline(source) {
  const sought = byId("search").value.trim().toLowerCase();
  const all = report.subscriptions.filter((it) => it.source === source.name && it.name.toLowerCase().includes(sought));
  const isBad = (it) => Number(TONES[it.state] === "bad" || driftedTables(it).length > 0);
  const shown = all.sort((a, b) => isBad(b) - isBad(a)).slice(0, SUBSCRIPTIONS_MAX);
  const column = (title, ...cards) => make("div.column", {}, make("h2", {}, title), ...cards);
  return make("section.pipeline", {},
    column("Source", sourceCard(source)),
    column("Log", logCard(source)),
    column("Subscriptions", shown.map(subscriptionCard),
      all.length === 0 && make("p.faint", {}, "None"),
      all.length > shown.length && make("p.faint", {}, `and ${all.length - shown.length} more; find them by name`)));
}

// The lines between the cards, which must be laid out first.
function wires(section) {
  const origin = section.getBoundingClientRect();
  const socket = (node, side) => {
    const box = node.getBoundingClientRect();
    return [box[side] - origin.left, box.top - origin.top + 22];
  };
  const wire = (kind, d) => make(`path.${kind}`, { d });
  const [source, log] = [".source", ".log"].map((it) => section.querySelector(it));
  const cards = [...section.querySelectorAll(".subscription")];
  const [x, top] = socket(log, "right");
  const fork = x + 12;
  return [
    wire(source.dataset.wire, `M${socket(source, "right")} L${socket(log, "left")}`),
    ...cards.slice(-1).map((last) => wire("quiet", `M${x},${top} H${fork} V${socket(last, "left")[1]}`)),
    ...cards.map((it) => wire(it.dataset.wire, `M${fork},${socket(it, "left")[1]} L${socket(it, "left")}`)),
  ];
}

function summary() {
  if (outage) return [pill("bad", "no answer")];
  const { health, readiness, version, started_at: started, taken_at: now } = report;
  return [
    health.ok ? pill("good", "healthy") : pill("bad", counted(health.reasons.length, "problem")),
    readiness.ok ? pill("good", "ready") : pill("slow", "not ready"),
    make("small", {}, `version ${version}, up ${span(now - started)}`),
  ];
}

function notices() {
  const since = report ? ` This is how it was at ${new Date(report.taken_at * 1000).toLocaleTimeString()}.` : "";
  const refused = report?.reload_error;
  return [
    outage && `The relay does not answer (${outage}).${since}`,
    refused && `Reload, ${ago(refused.at)}: ${refused.message}`,
  ].filter(Boolean).map((text) => make("p.problem.bad", {}, text));
}

function draw() {
  if (!report && !outage) return;
  update(byId("summary"), summary());
  update(byId("notices"), notices());
  document.title = outage || !report.health.ok ? "(!) binrelay" : "binrelay";
  if (!report) return;
  update(byId("cluster"), relays(report));
  const main = byId("sources");
  byId("search").hidden = report.subscriptions.length <= 8 && !byId("search").value;
  main.classList.toggle("stale", Boolean(outage));
  const sections = report.sources.map(pipeline);
  sections.forEach((section, index) => {
    section.append(main.children[index]?.lastChild.cloneNode(true) ?? make("svg.wires", { "aria-hidden": true }));
  });
  update(main, sections);
  for (const section of main.children) update(section.lastChild, wires(section));
}

function remember() {
  const extended = (kind) => ({ name, rates }) => {
    const key = `${kind} ${name}`;
    return [key, [...(trends.get(key) ?? []), rates.bytes].slice(-SAMPLES)];
  };
  trends = new Map([...report.sources.map(extended("source")), ...report.subscriptions.map(extended("subscription"))]);
}

async function poll() {
  try {
    // Without the credentials that the address may hold for a proxy: fetch refuses those.
    const address = new URL("status.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    [report, outage] = [await response.json(), null];
    remember();
  } catch (error) {
    outage = error.message;
  }
  setTimeout(poll, INTERVAL_MS);
  draw();
}

byId("search").addEventListener("input", draw);
addEventListener("resize", draw);
poll();
