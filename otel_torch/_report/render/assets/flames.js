// A finding's flame graphs: where the slow steps spent their time, over where the healthy ones did.

const timeOf = (nodes) => sum(nodes.map((node) => node.time));

// `whole` is the time that the row's full width stands for.
function flameRow(nodes, whole, colour) {
  const boxes = nodes.map((node) => {
    const title = [node.name, node.file, `${duration(node.time)} a step`].filter(Boolean).join("\n");
    const name = element("span", { title, className: node.blamed ? "blamed" : "" }, node.name);
    const box = element("div", {}, name, flameRow(node.nodes, node.time));
    box.style.width = `${(100 * node.time) / whole}%`;
    if (colour) box.style.setProperty("--phase", colour(node.name));
    return box;
  });
  return element("div", { className: "flame-row" }, ...boxes);
}

// All of a finding's graphs share one scale, so that a wider box means more time.
function flameGraphs(graphs, open) {
  if (!graphs.length) return [];
  const whole = Math.max(...graphs.map((graph) => timeOf(graph.nodes)));
  const figures = graphs.map(({ title, nodes }) =>
    element("figure", {}, element("figcaption", {}, title), flameRow(nodes, whole, colourOf)),
  );
  const summary = element("summary", {}, "Flame graph of a step's stack samples");
  return [element("details", { className: "flames", open }, summary, ...figures)];
}
