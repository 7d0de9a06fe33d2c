// The heat map and the phases over time. They share one axis of steps.

const AXIS = 20;
const SMALLEST_CELL = 3; // finer cells are merged, and show their worst member

class StepCharts {
  constructor(onSelect) {
    this.metrics = [
      [data.ranks.length > 1 ? "time beyond the other ranks" : "time beyond the usual", (step) => this.beyondPeers(step)],
      ...uses.map((use, index) => [use, (step) => step.times.map((times) => times && times[index])]),
    ];
    this.selected = 0;
    this.usual = data.ranks.map((_, row) =>
      lowerMedian(data.steps.flatMap(({ times }) => (times[row] ? [busy(times[row])] : []))),
    );
    byId("metric").append(...this.metrics.map(([name]) => new Option(name)));
    byId("whose").append(new Option("the busiest rank in each step"), new Option("the mean rank"));
    for (const rank of data.ranks) byId("whose").append(new Option(`rank ${rank}`));
    byId("legend").append(...uses.map((use) => legendEntry(use, use)));
    byId("metric").onchange = byId("whose").onchange = () => this.measure();
    byId("all-steps").onclick = () => this.show(0, data.steps.length);

    const zoom = (from, to) => this.show(this.columns[this.columnAt(from)][0], this.columns[this.columnAt(to)][1]);
    interact(byId("heat"), {
      describe: (x, y) => this.describeCell(x, y),
      click: (x, y) => x >= GUTTER && onSelect(this.cellAt(x, y).step, data.ranks[this.cellAt(x, y).row]),
      zoom,
    });
    interact(byId("phases"), {
      describe: (x) => (x >= GUTTER ? this.describeBar(this.longestIn(this.columnAt(x))) : null),
      click: (x) => x >= GUTTER && onSelect(this.longestIn(this.columnAt(x))),
      zoom,
    });
    [this.first, this.stop] = [0, data.steps.length];
    this.measure();
  }

  // Only ranks of one pipeline stage do the same work. A rank without peers is compared with its other steps.
  beyondPeers(step) {
    const work = step.times.map((times) => times && busy(times));
    const stageOf = (row) => data.stages[data.ranks[row]] ?? 0;
    const peers = new Map();
    work.forEach((time, row) => {
      if (!peers.has(stageOf(row))) peers.set(stageOf(row), []);
      if (time !== null) peers.get(stageOf(row)).push(time);
    });
    const levels = new Map([...peers].map(([stage, times]) => [stage, times.length > 1 ? lowerMedian(times) : null]));
    return work.map((time, row) => time && Math.max(0, time - (levels.get(stageOf(row)) ?? this.usual[row])));
  }

  barOf(step) {
    const present = step.times.filter(Boolean);
    const choice = byId("whose").selectedIndex;
    if (choice === 0) return present.reduce((most, times) => (busy(times) > busy(most) ? times : most));
    if (choice === 1) return uses.map((_, index) => sum(present.map((times) => times[index])) / present.length);
    return step.times[choice - 2] ?? uses.map(() => 0);
  }

  measure() {
    this.values = data.steps.map(this.metrics[byId("metric").selectedIndex][1]);
    this.bars = data.steps.map((step) => this.barOf(step));
    this.draw();
  }

  show(first, stop) {
    [this.first, this.stop] = [first, stop];
    byId("all-steps").hidden = stop - first === data.steps.length;
    this.draw();
  }

  select(index) {
    this.selected = index;
    this.draw();
  }

  // Cuts [first, stop) into at most `most` runs of nearly equal length.
  static runs(first, stop, most) {
    const count = clamp(Math.floor(most), 1, stop - first);
    const edge = (index) => first + Math.floor((index * (stop - first)) / count);
    return Array.from({ length: count }, (_, index) => [edge(index), edge(index + 1)]);
  }

  draw() {
    this.width = byId("heat").clientWidth - GUTTER;
    this.columns = StepCharts.runs(this.first, this.stop, this.width / SMALLEST_CELL);
    this.heatHeight = Math.min(data.ranks.length * (data.ranks.length > 4 ? 14 : 26), 300);
    this.rows = StepCharts.runs(0, data.ranks.length, this.heatHeight / SMALLEST_CELL);
    this.drawHeat();
    this.drawBars();
  }

  columnAt(x) {
    return clamp(Math.floor(((x - GUTTER) / this.width) * this.columns.length), 0, this.columns.length - 1);
  }

  // Left edge and width. Wide columns get a gap between them.
  columnBox(index) {
    const edge = (at) => Math.round(GUTTER + (at * this.width) / this.columns.length);
    return [edge(index), edge(index + 1) - edge(index) - (this.width / this.columns.length > 7 ? 1 : 0)];
  }

  worst([first, stop], [top, bottom]) {
    const cell = { value: null, step: first, row: top };
    for (let step = first; step < stop; step++) {
      for (let row = top; row < bottom; row++) {
        const value = this.values[step][row];
        if (value !== null && (cell.value === null || value > cell.value)) Object.assign(cell, { value, step, row });
      }
    }
    return cell;
  }

  cellAt(x, y) {
    const row = clamp(Math.floor((y / this.heatHeight) * this.rows.length), 0, this.rows.length - 1);
    return this.worst(this.columns[this.columnAt(x)], this.rows[row]);
  }

  describeCell(x, y) {
    if (x < GUTTER || y > this.heatHeight) return null;
    const { value, step, row } = this.cellAt(x, y);
    const said = value === null ? "no data" : `${this.metrics[byId("metric").selectedIndex][0]}: ${duration(value)}`;
    return `${this.stepName(step)}, rank ${data.ranks[row]}\n${said}`;
  }

  stepName(index) {
    return `step ${data.steps[index].number}${data.steps[index].warmUp ? " (warm-up)" : ""}`;
  }

  longestIn(column) {
    let [longest, stop] = this.columns[column];
    for (let step = longest; step < stop; step++) if (sum(this.bars[step]) > sum(this.bars[longest])) longest = step;
    return longest;
  }

  describeBar(step) {
    const parts = this.bars[step].flatMap((time, index) => (time ? [`${uses[index]}: ${duration(time)}`] : []));
    return [this.stepName(step), ...parts].join("\n");
  }

  // The top of a scale. Warm-up, or one huge step, must not flatten all the rest.
  scaleTop(valueOfColumn) {
    const shown = this.columns.map((_, index) => index).filter((at) => !data.steps[this.columns[at][0]].warmUp);
    const tops = Float64Array.from(shown.length ? shown : this.columns.keys(), valueOfColumn).sort();
    return Math.min(tops.at(-1), 3 * tops[Math.floor((tops.length - 1) * 0.97)] || Infinity) || 1;
  }

  drawHeat() {
    const context = pen(byId("heat"), this.heatHeight + AXIS);
    const cells = this.columns.map((column) => this.rows.map((row) => this.worst(column, row).value));
    // Between ranks the scale is fixed, so that noise stays pale and a steady delay shows beside rare long ones.
    const betweenRanks = byId("metric").selectedIndex === 0;
    const top = betweenRanks ? data.stepTime / 2 || 1 : this.scaleTop((column) => Math.max(...cells[column]));
    byId("ramp-top").textContent = `${duration(top)} or more`;
    const [cold, warm, hot] = ["cold", "warm", "hot"].map(themed);
    const shades = Array.from({ length: 41 }, (_, level) =>
      level <= 20
        ? `color-mix(in srgb, ${warm} ${level ** 2 / 4}%, ${cold})`
        : `color-mix(in srgb, ${hot} ${(level - 20) * 5}%, ${warm})`,
    );
    const rowHeight = this.heatHeight / this.rows.length;
    const edge = (row) => Math.round(row * rowHeight);
    cells.forEach((values, column) => {
      const [x, width] = this.columnBox(column);
      context.globalAlpha = data.steps[this.columns[column][1] - 1].warmUp ? 0.4 : 1;
      values.forEach((value, row) => {
        if (value === null) return;
        context.fillStyle = shades[Math.round(Math.min(1, value / top) * 40)];
        context.fillRect(x, edge(row), width, edge(row + 1) - edge(row) - (rowHeight > 7 ? 1 : 0));
      });
    });
    context.globalAlpha = 1;
    const every = rowHeight >= 13 ? 1 : tickDistance(data.ranks.length, this.heatHeight / 24);
    for (let row = 0; row < data.ranks.length; row += every) {
      const y = Math.max(6, ((row + 0.5) / data.ranks.length) * this.heatHeight);
      label(context, `rank ${data.ranks[row]}`, GUTTER - 8, y, "right");
    }
    this.drawAxis(context, this.heatHeight);
  }

  drawBars() {
    const height = 130;
    const context = pen(byId("phases"), height + AXIS);
    const bars = this.columns.map((_, column) => this.bars[this.longestIn(column)]);
    const top = this.scaleTop((column) => sum(bars[column])) * 1.08;
    for (let time = 0; time < top * 0.96; time += tickDistance(top, 5)) {
      const y = Math.round(height * (1 - time / top));
      label(context, duration(time), GUTTER - 8, y, "right");
      context.fillStyle = themed("line");
      context.fillRect(GUTTER, y, this.width, 1);
    }
    bars.forEach((times, column) => {
      const [x, width] = this.columnBox(column);
      context.globalAlpha = data.steps[this.columns[column][1] - 1].warmUp ? 0.4 : 1;
      let y = height;
      times.forEach((time, index) => {
        y -= (time / top) * height;
        context.fillStyle = colourOf(uses[index]);
        context.fillRect(x, y, width, (time / top) * height);
      });
    });
    context.globalAlpha = 1;
    this.drawAxis(context, height);
  }

  drawAxis(context, y) {
    const middle = (step) => {
      const [x, width] = this.columnBox(this.columns.findIndex(([, stop]) => step < stop));
      return x + width / 2;
    };
    const every = Math.max(1, tickDistance(this.stop - this.first, this.width / 70));
    label(context, "step", GUTTER - 8, y + 13, "right");
    for (let step = Math.ceil(this.first / every) * every; step < this.stop; step += every) {
      label(context, data.steps[step].number, middle(step), y + 13, "center");
    }
    if (this.selected >= this.first && this.selected < this.stop) {
      const x = middle(this.selected);
      context.fillStyle = themed("ink");
      context.fill(new Path2D(`M${x} ${y + 1}l5 6h-10z`));
    }
  }
}
