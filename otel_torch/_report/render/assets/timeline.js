// One step's spans on every rank. Only the ranks scrolled into view are drawn.

const ROW = 17;
const RANK_GAP = 7;
const KIND_COLOURS = new Map([
  ["collective", colourOf("communicating")], ["pause", colourOf("paused")], ["setup", colourOf("paused")],
]);

class Timeline {
  constructor() {
    this.packed = byId("timelines").textContent.split("\n");
    byId("order").selectedIndex = data.ranks.length > 8 ? 0 : 1;
    byId("order").onchange = () => this.arrange();
    byId("scroller").onscroll = () => this.draw();
    byId("timeline").ondblclick = () => this.show(0, this.length);
    interact(byId("timeline"), {
      describe: (x, y) => {
        const { rank, span } = this.hit(x, y);
        return span && `${span[0]}: ${duration(span[3])}\nrank ${rank.rank}, from ${duration(span[2])}`;
      },
      click: (x, y) => this.inspect(this.hit(x, y)),
      zoom: (from, to) => this.show(this.timeAt(from), this.timeAt(to)),
    });
  }

  async open(index, rank) {
    this.wanted = index;
    const ranks = this.packed[index] ? await unpack(this.packed[index]) : [];
    if (this.wanted !== index) return;
    const step = data.steps[index];
    const work = new Map(step?.times.map((times, row) => [data.ranks[row], times && busy(times)]));
    // Where nobody's work is known, the rank that was asked for counts as the busiest.
    this.ranks = ranks.map((entry) => ({ ...entry, work: work.get(entry.rank) ?? Number(entry.rank === rank) }));
    this.marked = rank;
    // A step that never finished may have no rank spans to give its length.
    const ends = ranks.flatMap(({ rows }) => rows.flat().filter(([, kind]) => kind === "rank" || !step));
    this.length = ends.reduce((most, [, , start, length]) => Math.max(most, start + length), 1);
    [this.from, this.to] = [0, this.length];
    this.arrange(rank);
    this.inspect({ rank: this.ranks.find((entry) => entry.rank === rank) ?? this.ranks[0] });
    byId("no-spans").hidden = ranks.length > 0;
    byId("no-spans").textContent = `This page does not hold the step's spans. Report again with --steps ${step?.number}.`;
    byId("step-title").textContent = `${timelineTitle(index)} · ${duration(step?.duration ?? this.length)}`;
  }

  arrange(wantedRank) {
    const byWork = byId("order").selectedIndex === 0;
    this.ranks.sort((a, b) => (byWork && b.work - a.work) || a.rank - b.rank);
    this.height = 0;
    for (const entry of this.ranks) {
      entry.top = this.height;
      this.height += entry.rows.length * ROW + RANK_GAP;
    }
    byId("extent").style.height = `${this.height}px`;
    byId("scroller").scrollTop = (this.ranks.find(({ rank }) => rank === wantedRank)?.top ?? 0) - 3 * ROW;
    this.draw();
  }

  show(from, to) {
    [this.from, this.to] = [from, Math.max(to, from + 10)];
    this.draw();
  }

  timeAt(x) {
    return this.from + (Math.max(0, x - GUTTER) / this.width) * (this.to - this.from);
  }

  xOf(time) {
    return GUTTER + clamp((time - this.from) / (this.to - this.from), 0, 1) * this.width;
  }

  hit(x, y) {
    const at = y + byId("scroller").scrollTop;
    const rank = this.ranks.findLast(({ top }) => top <= at) ?? this.ranks[0];
    const under = ([, , start, length]) => this.xOf(start) - 1 <= x && x <= this.xOf(start + length) + 1;
    return { rank, span: x > GUTTER ? rank.rows[Math.floor((at - rank.top) / ROW)]?.find(under) : undefined };
  }

  inspect({ rank, span }) {
    byId("step-trace").replaceChildren(rank ? traceLink(rank.trace) : "");
    byId("span").hidden = !span;
    if (!span) return;
    const [name, kind, , length, attributes] = span;
    const fields = [[kind, name], ["on rank", rank.rank], ["took", duration(length)], ...Object.entries(attributes)];
    byId("span").replaceChildren(...fields.flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]));
  }

  draw() {
    if (!this.ranks) return;
    const { scrollTop, clientHeight, clientWidth } = byId("scroller");
    this.width = clientWidth - GUTTER;
    const ruler = pen(byId("ruler"), 18);
    const context = pen(byId("timeline"), clientHeight);
    const [line, ink, cold, hot] = ["line", "ink", "cold", "hot"].map(themed);
    const every = tickDistance(this.to - this.from, this.width / 90);
    for (let time = Math.ceil(this.from / every) * every; time < this.to - every / 4; time += every) {
      label(ruler, duration(time), this.xOf(time), 8, "center");
      context.fillStyle = line;
      context.fillRect(Math.round(this.xOf(time)), 0, 1, clientHeight);
    }
    for (const { rank, rows, top } of this.ranks) {
      if (top + rows.length * ROW < scrollTop || top > scrollTop + clientHeight) continue;
      label(context, `rank ${rank}`, GUTTER - 8, top - scrollTop + ROW / 2, "right", rank === this.marked ? hot : ink);
      rows.forEach((spans, row) => {
        const y = top - scrollTop + row * ROW;
        for (const [name, kind, start, length, attributes] of spans) {
          if (start > this.to || start + length < this.from) continue;
          const x = this.xOf(start);
          const width = Math.max(1, this.xOf(start + length) - x - 0.5);
          const failed = "error" in attributes || kind === "stall";
          context.fillStyle = failed ? hot : kind === "rank" ? cold : KIND_COLOURS.get(kind) ?? colourOf(name);
          context.fillRect(x, y, width, ROW - 1);
          const fits = (text) => context.measureText(text).width < width - 8;
          const text = [`${kind === "rank" ? "step" : name}  ${duration(length)}`, name].find(fits);
          if (text) label(context, text, x + 4, y + ROW / 2, "left", kind === "rank" && !failed ? ink : "#fff");
        }
      });
    }
  }
}
