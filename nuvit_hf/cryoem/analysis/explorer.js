// The plot of the particles, and what a click or a lasso in it does.
// A "point" counts the particles that are drawn. A "position" counts all of them, and an "index" is a row of their file.
"use strict";

const THUMBNAILS_SHOWN = 12;
const LATENTS_IN_A_MEAN = 300;
const SLIP_PIXELS = 8; // a drag that stays within so many is a click
const REACH_PIXELS = 40;
const DOUBLE_CLICK_MS = 400;
const FRAME_MS = 200;
const MOST_LISTED = 40;
const SCALE = ["#440154", "#3b528b", "#21918c", "#5ec962", "#c9a400"]; // viridis, with an end that shows on white
const byId = (id) => document.getElementById(id);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
const counted = (count) => count.toLocaleString("en");
const save = (file, name) => create("a", { href: URL.createObjectURL(file), download: name }).click();
const asScale = (colours) => colours.map((colour, place) => [place / (colours.length - 1), colour]);

/** Replace every array that `explorer.py` packed by its values. */
async function unpack(value) {
  if (value === null || typeof value !== "object") return value;
  if (!("gzip" in value)) {
    await Promise.all(Object.keys(value).map(async (key) => (value[key] = await unpack(value[key]))));
    return value;
  }
  const text = atob(value.gzip);
  const packed = new Uint8Array(text.length);
  for (let byte = 0; byte < text.length; byte++) packed[byte] = text.charCodeAt(byte);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const values = new Float64Array(value.length).fill(value.low);
  for (let start = 0, scale = value.step; start < planes.length; start += values.length, scale *= 256)
    for (let item = 0; item < values.length; item++) values[item] += scale * planes[start + item];
  return values;
}

/** Mark the particles inside a polygon, by the even-odd rule. Those at one height share their crossings. */
function insidePolygon(xs, ys, polygon) {
  const crossings = new Map();
  const crossingsAt = (y) =>
    polygon.y.flatMap((start, edge) => {
      const end = polygon.y.at(edge - 1);
      if (start > y === end > y) return [];
      return polygon.x[edge] + ((y - start) / (end - start)) * (polygon.x.at(edge - 1) - polygon.x[edge]);
    });
  const inside = new Uint8Array(xs.length);
  for (let position = 0; position < xs.length; position++) {
    if (!crossings.has(ys[position])) crossings.set(ys[position], crossingsAt(ys[position]));
    for (const x of crossings.get(ys[position])) inside[position] ^= x > xs[position];
  }
  return inside;
}

class Explorer {
  constructor(data, sprite) {
    Object.assign(this, { data, sprite, views: new Map(data.views), colours: new Map(data.colours) });
    this.points = Array.from(data.drawn.keys());
    let index = 0;
    this.indices = data.indexSteps.map((step) => (index += step));
    this.varies = data.varies;
    this.picked = this.region = this.kept = this.playing = null;
    this.surfaces = new Surfaces(byId("maps"), data.maps.size);
  }

  async start() {
    byId("view").append(...Array.from(this.views.keys(), (name) => new Option(name)));
    byId("colour").append(...Array.from(this.colours, ([name, { label }]) => new Option(label, name)));
    byId("trajectory").append(...this.data.trajectories.map(([name]) => new Option(name)));
    if (!this.varies) byId("colour").value = "junk_probability";
    byId("view").onchange = byId("colour").onchange = () => this.drawPlot();
    byId("level").oninput = () => this.drawMap();
    byId("clear").onclick = () => this.select(null);
    byId("download").onclick = () => this.download(this.region.indices, "indices.txt");
    byId("others").onclick = () => {
      const chosen = new Set(this.region.indices);
      this.download(this.indices.filter((index) => !chosen.has(index)), "other_indices.txt");
    };
    byId("closer").onclick = () => this.surfaces.zoom(1 / 1.25);
    byId("farther").onclick = () => this.surfaces.zoom(1.25);
    byId("reset").onclick = () => this.surfaces.look(firstCamera());
    byId("picture").onclick = () => Plotly.downloadImage(byId("map"), { filename: "map", format: "png", scale: 3 });
    byId("picture").disabled = !HAS_WEBGL;
    byId("mrc").onclick = () => save(mrcFile(this.density, this.data.maps), "map_preview.mrc");
    byId("keep").onclick = () => this.keep();
    byId("play").onclick = () => (this.playing ? this.stop() : this.play());
    await this.select(null);
    this.followThePointer();
    byId("explorer").ariaBusy = "false";
  }

  /** Tell clicks from lassos here, since plotly takes a click that slips by one pixel for a lasso. */
  followThePointer() {
    let press = null;
    let lastClick = { timeStamp: -Infinity };
    const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    const down = (event) => {
      press = event.button === 0 && event.target.closest(".nsewdrag") ? event : null;
      [this.dragged, this.adding] = [false, event.shiftKey];
    };
    byId("plot").addEventListener("pointerdown", down, true);
    const hideShift = (event) => Object.defineProperty(event, "shiftKey", { value: false }); // plotly would add regions too
    byId("plot").addEventListener("mousedown", hideShift, true);
    addEventListener("pointermove", (event) => (this.dragged ||= press !== null && apart(event, press) > SLIP_PIXELS), true);
    addEventListener("pointerup", (event) => {
      const click = this.dragged ? null : press;
      press = null;
      if (!click) return;
      const isDouble = click.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS && apart(click, lastClick) <= SLIP_PIXELS;
      lastClick = event;
      setTimeout(() => (isDouble ? this.select(null) : this.clickAt(click))); // after plotly has finished its drag
    }, true);
    byId("plot").on("plotly_selected", (event) => {
      if (this.dragged && event?.lassoPoints) this.select(event.lassoPoints, this.adding);
    });
  }

  clickAt({ clientX, clientY }) {
    const box = byId("plot").querySelector(".nsewdrag").getBoundingClientRect();
    const { data: [{ x, y }], layout: { xaxis, yaxis } } = byId("plot");
    const share = (value, { range: [low, high] }) => (value - low) / (high - low);
    const pixels = (point) =>
      Math.hypot(box.left + box.width * share(x[point], xaxis) - clientX, box.bottom - box.height * share(y[point], yaxis) - clientY);
    const nearest = this.points.reduce((best, point) => (pixels(point) < pixels(best) ? point : best));
    this.stop();
    return pixels(nearest) <= REACH_PIXELS ? this.pick(nearest) : this.drawPlot();
  }

  /** Show the present map beside those that follow, or stop doing so. */
  async keep() {
    this.kept = this.kept ? null : this.density;
    byId("kept").hidden = !this.kept;
    byId("keep").textContent = this.kept ? "Drop the kept map" : "Keep beside";
    await this.drawMap();
    for (const element of this.surfaces.elements) if (!element.hidden) Plotly.Plots.resize(element);
  }

  /** Go back and forth along the chosen trajectory until `stop`. */
  async play() {
    const playing = (this.playing = {});
    byId("play").textContent = "Stop";
    for (let step = 0; this.playing === playing; step++) {
      const frames = new Map(this.data.trajectories).get(byId("trajectory").value);
      const last = frames.length - 1;
      const pause = new Promise((resolve) => setTimeout(resolve, FRAME_MS));
      await Promise.all([this.pick(frames[last - Math.abs((step % (2 * last)) - last)]), pause]);
    }
  }

  stop() {
    this.playing = null;
    byId("play").textContent = "Play";
  }

  get axes() {
    return this.views.get(byId("view").value).map((name) => this.data.axes[name]);
  }

  latent(point) {
    const length = this.data.latents.length / this.points.length;
    return this.data.latents.subarray(point * length, (point + 1) * length);
  }

  /** Show one particle's state, and the pictured particles that are most like it. */
  pick(point) {
    this.picked = point;
    const value = (name) => this.colours.get(name).values[point];
    const facts = [`Particle ${this.indices[this.data.drawn[point]]}`];
    if (this.varies) facts.push(`cluster ${this.colours.get("cluster").names[value("cluster")]}`);
    facts.push(`probability of junk ${value("junk_probability").toFixed(2)}`, `outlier score ${value("outlier_score").toFixed(1)}`);
    const byLatent = this.varies && byId("view").value !== "Junk";
    const place = (other) => (byLatent ? this.latent(other) : this.axes.map(({ values }) => values[this.data.drawn[other]]));
    const distances = this.data.thumbnails.points.map((other) => squaredDistance(place(other), place(point)));
    const nearest = Array.from(distances.keys()).sort((a, b) => distances[a] - distances[b]);
    const latent = Array.from(this.latent(point), (x) => x.toFixed(3)).join(" ");
    const detail = this.varies ? `Its latent is ${latent}` : "The map is the consensus.";
    return this.show([point], nearest, `${facts.join(", ")}. ${detail}`);
  }

  /** Take all the particles in a polygon of the present plot, drawn or not. `null` clears the region. */
  select(polygon, adding = false) {
    this.stop();
    const [[x, y], before] = [this.axes, adding && this.region];
    const inside = polygon && insidePolygon(x.values, y.values, polygon);
    if (before) before.inside.forEach((was, position) => (inside[position] |= was));
    const outlines = [...(before ? before.outlines : []), { polygon, view: byId("view").value }];
    const indices = polygon ? this.indices.filter((_, position) => inside[position]) : [];
    const points = polygon ? this.points.filter((point) => inside[this.data.drawn[point]]) : [];
    this.picked = null;
    this.region = indices.length ? { outlines, inside, indices, points } : null;
    byId("download").disabled = byId("others").disabled = byId("clear").disabled = !this.region;
    const total = `${counted(this.indices.length)} particles`;
    const everything = `${total}, of which ${counted(this.points.length)} are drawn`;
    byId("selection").textContent = polygon ? `${counted(indices.length)} of ${total} selected` : everything;
    const pictured = this.data.thumbnails.points;
    const pictures = Array.from(pictured.keys()).filter((x) => !this.region || inside[this.data.drawn[pictured[x]]]);
    const text = this.varies && points.length ? "The mean map of the region." : "The consensus map.";
    return this.show(points, pictures.reverse(), text); // reversed, because the worst outliers come first
  }

  async show(points, pictures, text) {
    const stride = Math.ceil(points.length / LATENTS_IN_A_MEAN);
    const latents = points.filter((_, place) => place % stride === 0).map((point) => this.latent(point));
    this.density = stateMap(this.data.maps, latents);
    drawProjections(byId("projections"), this.density, this.data.maps.size);
    byId("thumbnails").replaceChildren(...pictures.slice(0, THUMBNAILS_SHOWN).map((number) => this.thumbnail(number)));
    await Promise.all([this.drawPlot(), this.drawMap()]);
    byId("state").textContent = text;
  }

  thumbnail(number) {
    const { size, points } = this.data.thumbnails;
    const [canvas, columns] = [create("canvas", { width: size, height: size }), this.sprite.width / size];
    canvas.getContext("2d").drawImage(this.sprite, -(number % columns) * size, -Math.floor(number / columns) * size);
    const figure = create("figure");
    figure.append(canvas, create("figcaption", { textContent: this.indices[this.data.drawn[points[number]]] }));
    return figure;
  }

  drawMap() {
    const level = this.data.maps.level * byId("level").value;
    byId("level-value").textContent = level.toPrecision(3);
    const beside = this.kept && this.surfaces.draw(byId("kept"), this.kept, level, ["#4a2c0c", "#f0b87c"]);
    return Promise.all([this.surfaces.draw(byId("map"), this.density, level, ["#14263f", "#93bdf0"]), beside]);
  }

  /** Return the points' colours. Users' names go in a legend of plain text, since plotly would read them as markup. */
  colouring() {
    const { label, values, names = [], colours, range } = this.colours.get(byId("colour").value);
    const isListed = !range && names.length <= MOST_LISTED;
    const entries = (isListed ? names : []).map((name, code) =>
      create("span", { textContent: name, style: `--colour: ${colours[code]}` }),
    );
    const ends = `${label}, numbered from 1 (${names[0]}) to ${names.length} (${names.at(-1)})`;
    byId("legend").replaceChildren(range ? "" : isListed ? `${label}:` : ends, ...entries);
    if (isListed) return { color: values, cmin: 0, cmax: names.length, colorscale: asScale([...colours, colours[0]]) };
    const [cmin, cmax] = range ?? [1, names.length];
    const colorbar = { thickness: 12, title: { text: label, side: "right" } };
    const color = range ? values : values.map((code) => code + 1);
    return { color, cmin, cmax, colorscale: asScale(SCALE), showscale: true, colorbar };
  }

  drawPlot() {
    const view = byId("view").value;
    const [x, y] = this.axes.map(({ values }) => this.data.drawn.map((position) => values[position]));
    const marker = { size: this.points.length > 5000 ? 3 : 5, opacity: this.region ? 1 : 0.7, ...this.colouring() };
    const trace = { type: HAS_WEBGL ? "scattergl" : "scatter", mode: "markers", x, y, marker, hoverinfo: "none" };
    trace.unselected = { marker: { color: "#dcdcdc", opacity: 0.5 } };
    const note = (point, properties) => ({ x: x[point], y: y[point], showarrow: false, ...properties });
    const numbered = byId("colour").value === "cluster" && view !== "Junk" ? this.data.centres : [];
    const annotations = numbered.map((point, code) => note(point, { text: `${code + 1}`, bgcolor: "#fffc" }));
    if (this.picked !== null) annotations.push(note(this.picked, { text: "✚", font: { size: 20, color: "black" } }));
    const path = ({ polygon: { x, y } }) => `M${x.map((value, corner) => `${value},${y[corner]}`).join("L")}Z`;
    const outlines = (this.region?.outlines ?? []).filter((outline) => outline.view === view);
    const [xaxis, yaxis] = this.axes.map(({ label }) => ({ title: { text: label }, zeroline: false }));
    const layout = { xaxis, yaxis, annotations, dragmode: "lasso", uirevision: view, selections: [] };
    layout.shapes = outlines.map((outline) => ({ type: "path", path: path(outline), line: { width: 1, dash: "dot" } }));
    layout.margin = { l: 50, r: 10, t: 30, b: 45 };
    layout.selectionrevision = this.revision = (this.revision ?? 0) + 1; // the region is ours to keep, not plotly's
    const modeBarButtons = [["lasso2d", "zoom2d", "pan2d", "resetScale2d", "toImage"]];
    const config = { modeBarButtons, displayModeBar: true, displaylogo: false, doubleClick: false, responsive: true };
    return Plotly.react(byId("plot"), [{ ...trace, selectedpoints: this.region?.points ?? null }], layout, config);
  }

  download(indices, name) {
    save(new Blob([[...new Set(indices)].join("\n"), "\n"], { type: "text/plain" }), name);
  }
}

(async () => {
  const data = await unpack(JSON.parse(byId("explorer-data").textContent));
  const sprite = create("img", { src: data.thumbnails.sprite });
  await sprite.decode();
  window.nuvit = new Explorer(data, sprite);
  await window.nuvit.start();
})().catch((error) => {
  byId("selection").textContent = `The plot cannot be shown: ${error.message}. Try a newer browser.`;
  throw error;
});
