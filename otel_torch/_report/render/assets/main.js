// Fills the page and wires its views together.

const stepOfTrace = new Map(data.stepOfTrace);
let charts, timeline;

function select(index, rank) {
  charts?.select(index);
  byId("previous").disabled = index === 0;
  byId("next").disabled = index === timelineCount - 1;
  return timeline.open(index, rank);
}

// A real link, so that the browser's Back button returns to where it was clicked.
function timelineLink(index, rank) {
  const onclick = () => select(index, rank);
  return element("a", { className: "timeline", href: "#step", onclick }, timelineTitle(index).toLowerCase());
}

function tableSection({ title, headings, alignment, rows, caption }) {
  const isBlamed = (rank, heading) =>
    data.findings.some((f) => f.kind === "straggler" && f.phase === heading && f.ranks.includes(Number(rank)));
  const stepLink = (traceId) => (stepOfTrace.has(traceId) ? [timelineLink(stepOfTrace.get(traceId))] : []);
  const cell = (tag, row, column) => {
    const isTrace = tag === "td" && headings[column] === "trace" && alignment[column] === "<";
    const content = isTrace ? [traceLink(row[column]), " ", ...stepLink(row[column])] : [row[column]];
    const blamed = headings[0] === "rank" && isBlamed(row[0], headings[column]);
    return element(tag, { className: alignment[column] === "<" ? "left" : blamed ? "blamed" : "" }, ...content);
  };
  const line = (tag, row) => element("tr", {}, ...row.map((_, column) => cell(tag, row, column)));
  const table = element("table", {}, line("th", headings), ...rows.map((row) => line("td", row)));
  const section = element("section", { className: alignment.includes("<") ? "wide" : "" }, element("h3", {}, title));
  section.append(element("div", { className: "rows" }, table));
  if (caption) section.append(element("p", { className: "caption" }, caption));
  return section;
}

showTime();
showFindings(timelineLink);
byId("detail").hidden = !timelineCount && !data.tables.length;
byId("tables").append(...data.tables.map(tableSection));
byId("limits").hidden = !data.notes.length;
byId("notes").append(...data.notes.map((note) => element("li", {}, note)));

if (data.steps.length) {
  byId("charts").hidden = false;
  charts = new StepCharts(select);
}
if (timelineCount) {
  byId("step").hidden = false;
  timeline = new Timeline();
  byId("previous").onclick = () => select(timeline.wanted - 1);
  byId("next").onclick = () => select(timeline.wanted + 1);
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    charts?.draw();
    timeline.draw();
  };
  const first = data.findings.find((finding) => finding.timelines.length);
  await select(first?.timelines[0] ?? data.steps.length >> 1, first?.ranks[0]);
}
document.body.dataset.ready = "";
