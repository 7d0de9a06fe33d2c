// Fills the page and wires its views together.

const stepOfTrace = new Map(data.steps.flatMap(({ traces }, index) => traces.map((id) => [id, index])));
let charts, timeline;

function select(index, rank) {
  charts.select(index);
  byId("previous").disabled = index === 0;
  byId("next").disabled = index === data.steps.length - 1;
  return timeline.open(index, rank);
}

function stepButton(traceId, rank) {
  if (!stepOfTrace.has(traceId)) return [];
  const index = stepOfTrace.get(traceId);
  const onclick = () => select(index, rank).then(() => byId("step").scrollIntoView({ block: "nearest" }));
  return [element("button", { onclick }, `step ${data.steps[index].number}`)];
}

function findingItem({ kind, cost_ms_per_step: cost, message, trace_ids: traces, ranks, phase, details }) {
  const bar = element("div", { className: "bar" }, element("h2", {}, kind.replace("_", " ")));
  const who = ranks.length > 1 ? `${ranks.length} ranks` : ranks.length && `rank ${ranks[0]}`;
  bar.append([who, phase, cost !== null && `${duration(cost * 1000)} a step`].filter(Boolean).join(" · "));
  bar.append(...traces.flatMap((id) => stepButton(id, ranks[0])));
  if (traces.length) bar.append(element("span", { className: "hint" }, traceLink(traces[0])));
  const item = element("li", { className: kind }, bar);
  if (message !== data.verdict) item.append(element("p", {}, message));
  if (details.stack) item.append(element("pre", {}, details.stack));
  return item;
}

function tableSection({ title, headings, alignment, rows, caption }) {
  const isBlamed = (rank, heading) =>
    data.findings.some((f) => f.kind === "straggler" && f.phase === heading && f.ranks.includes(Number(rank)));
  const cell = (tag, row, column) => {
    const isTrace = tag === "td" && headings[column] === "trace" && alignment[column] === "<";
    const content = isTrace ? [traceLink(row[column]), " ", ...stepButton(row[column])] : [row[column]];
    const blamed = headings[0] === "rank" && isBlamed(row[0], headings[column]);
    return element(tag, { className: alignment[column] === "<" ? "left" : blamed ? "blamed" : "" }, ...content);
  };
  const line = (tag, row) => element("tr", {}, ...row.map((_, column) => cell(tag, row, column)));
  const table = element("table", {}, line("th", headings), ...rows.map((row) => line("td", row)));
  if (caption) table.createCaption().textContent = caption;
  return element("section", { className: alignment.includes("<") ? "wide" : "" }, element("h2", {}, title), table);
}

byId("headline").textContent = data.headline;
byId("findings").append(...data.findings.map(findingItem));
byId("notes").append(...data.notes.map((note) => element("li", {}, note)));
byId("tables").append(...data.tables.map(tableSection));

if (data.steps.length) {
  byId("charts").hidden = false;
  charts = new StepCharts(select);
  timeline = new Timeline();
  byId("previous").onclick = () => select(charts.selected - 1);
  byId("next").onclick = () => select(charts.selected + 1);
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    charts.draw();
    timeline.draw();
  };
  const shown = data.findings.flatMap((finding) => finding.trace_ids).find((id) => stepOfTrace.has(id));
  await select(stepOfTrace.get(shown) ?? data.steps.length >> 1);
}
document.body.dataset.ready = "";
