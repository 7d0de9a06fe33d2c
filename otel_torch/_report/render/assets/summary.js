// The top of the page: where the time went, and the findings.

function showTime() {
  byId("time").hidden = !data.figures.length;
  for (const [name, value, meaning] of data.figures) {
    const figure = [element("dt", {}, name), element("dd", {}, value, element("small", {}, meaning))];
    byId("figures").append(element("div", {}, ...figure));
  }
  for (const { name, share, text } of data.wallTime) {
    const style = `flex: ${100 * share}; background: ${colourOf(name)}`;
    byId("wall-time").append(element("div", { style, title: `${name}: ${text}` }));
    byId("causes").append(legendEntry(name, element("b", {}, name), text));
  }
}

// `timelineLink(index, rank)` makes a link that opens one of the page's timelines.
function showFindings(timelineLink) {
  byId("found").hidden = !data.findings.length;
  data.findings.forEach((finding, index) => {
    const { kind, title, tags, cost, message, ranks, timelines, stacks, code, flames } = finding;
    const links = timelines.map((timeline) => timelineLink(timeline, ranks[0]));
    links[0]?.prepend("Timeline: ");
    const bar = element("div", { className: "bar" }, element("h3", {}, title));
    bar.append(...tags.map((tag) => element("span", { className: "tag" }, tag)));
    bar.append(element("span", { className: "cost" }, cost), element("span", { className: "links" }, ...links));
    const card = element("li", { className: kind }, bar);
    if (message) card.append(element("p", {}, message));
    card.append(findingFacts(finding));
    card.append(...stacks.map((stack, place) => stackView(stack, place ? null : code[0], index === 0 && place < 2)));
    card.append(...flameGraphs(flames, index === 0));
    byId("findings").append(card);
  });
}

function findingFacts({ code, advice, waits, traces }) {
  const places = code.map(({ file, line, function: name }) => element("code", {}, `${file}:${line} in ${name}`));
  const rows = { Code: places, Try: advice ? [advice] : [], Waits: waits, Trace: traces.slice(0, 1).map(traceLink) };
  const list = element("dl", { className: "facts" });
  for (const [name, values] of Object.entries(rows)) {
    if (values.length) list.append(element("dt", {}, name), ...values.map((value) => element("dd", {}, value)));
  }
  places[0]?.parentElement.classList.add("likeliest");
  list.hidden = !list.children.length;
  return list;
}

// `blamed` is the frame to mark, if any.
function stackView({ title, lines }, blamed, open) {
  const isBlamed = (line) => blamed && line.includes(`"${blamed.file}", line ${blamed.line},`);
  const text = element("pre", {}, ...lines.map((line) => element(isBlamed(line) ? "mark" : "span", {}, `${line}\n`)));
  return element("details", { open }, element("summary", {}, title), element("div", { className: "stack" }, text));
}
