// The plot of the particles, and what a click or a lasso in it does.
// A "point" counts the particles that are drawn. A "position" counts all of them, and an "index" is a row of their file.
"use strict";

const THUMBNAILS_SHOWN = 12;
const LATENTS_IN_A_MEAN = 300;
const byId = (id) => document.getElementById(id);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
const counted = (count) => count.toLocaleString("en");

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
    this.picked = this.region = null;
  }

  async start() {
    byId("view").append(...Array.from(this.views.keys(), (name) => new Option(name)));
    byId("colour").append(...Array.from(this.colours, ([name, { label }]) => new Option(label, name)));
    if (!this.varies) byId("colour").value = "outlier_score";
    byId("view").onchange = byId("colour").onchange = () => this.drawPlot();
    byId("level").oninput = () => this.drawMap();
    byId("clear").onclick = () => this.select(null);
    byId("download").onclick = () => this.download();
    await this.select(null);
    byId("plot").on("plotly_click", ({ points }) => this.pick(points[0].pointIndex));
    byId("plot").on("plotly_selected", (event) => event?.lassoPoints && this.select(event.lassoPoints));
    byId("explorer").ariaBusy = "false";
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
    facts.push(`outlier score ${value("outlier_score").toFixed(1)}`);
    const byLatent = this.varies && byId("view").value !== "Junk";
    const place = (other) => (byLatent ? this.latent(other) : this.axes.map(({ values }) => values[this.data.drawn[other]]));
    const distances = this.data.thumbnails.points.map((other) => squaredDistance(place(other), place(point)));
    const nearest = Array.from(distances.keys()).sort((a, b) => distances[a] - distances[b]);
    const latent = Array.from(this.latent(point), (x) => x.toFixed(3)).join(" ");
    const detail = this.varies ? `Its latent is ${latent}` : "The map is the consensus.";
    return this.show([point], nearest, `${facts.join(", ")}. ${detail}`);
  }

  /** Take all the particles in a polygon of the present plot, drawn or not. `null` clears the region. */
  select(polygon) {
    const [x, y] = this.axes;
    const inside = polygon && insidePolygon(x.values, y.values, polygon);
    const indices = polygon ? this.indices.filter((_, position) => inside[position]) : [];
    const points = polygon ? this.points.filter((point) => inside[this.data.drawn[point]]) : [];
    this.picked = null;
    this.region = indices.length ? { polygon, indices, points, view: byId("view").value } : null;
    byId("download").disabled = byId("clear").disabled = !this.region;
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
    return drawSurface(byId("map"), this.density, this.data.maps.size, level);
  }

  /** Return the points' colours. Users' names go in a legend of plain text, since plotly would read them as markup. */
  colouring() {
    const { values, names = [], range } = this.colours.get(byId("colour").value);
    const { palette } = this.data;
    const isListed = !range && names.length <= 2 * palette.length;
    const entries = (isListed ? names : []).map((name, code) =>
      create("span", { textContent: name, style: `--colour: ${palette[code % palette.length]}` }),
    );
    byId("legend").replaceChildren(...entries);
    if (!range && !isListed) byId("legend").textContent = `From ${names[0]} (dark) to ${names.at(-1)} (light)`;
    if (!isListed) {
      const [cmin, cmax] = range ?? [0, names.length - 1];
      return { color: values, cmin, cmax, colorscale: "Viridis", showscale: Boolean(range), colorbar: { thickness: 12 } };
    }
    const colorscale = palette.map((colour, code) => [code / (palette.length - 1), colour]);
    return { color: values.map((code) => code % palette.length), cmin: 0, cmax: palette.length - 1, colorscale };
  }

  drawPlot() {
    const view = byId("view").value;
    const [x, y] = this.axes.map(({ values }) => this.data.drawn.map((position) => values[position]));
    const marker = { size: this.points.length > 5000 ? 3 : 5, opacity: 0.7, ...this.colouring() };
    const trace = { type: HAS_WEBGL ? "scattergl" : "scatter", mode: "markers", x, y, marker, hoverinfo: "none" };
    const note = (point, properties) => ({ x: x[point], y: y[point], showarrow: false, ...properties });
    const numbered = byId("colour").value === "cluster" && view !== "Junk" ? this.data.centres : [];
    const annotations = numbered.map((point, code) => note(point, { text: `${code + 1}`, bgcolor: "#fffc" }));
    if (this.picked !== null) annotations.push(note(this.picked, { text: "✚", font: { size: 20, color: "black" } }));
    const { polygon } = this.region?.view === view ? this.region : {};
    const path = polygon && `M${polygon.x.map((value, corner) => `${value},${polygon.y[corner]}`).join("L")}Z`;
    const [xaxis, yaxis] = this.axes.map(({ label }) => ({ title: { text: label }, zeroline: false }));
    const layout = { xaxis, yaxis, annotations, dragmode: "lasso", uirevision: view, hoverdistance: 40 };
    layout.shapes = polygon ? [{ type: "path", path, line: { width: 1, dash: "dot" } }] : [];
    layout.margin = { l: 50, r: 10, t: 30, b: 45 };
    layout.selectionrevision = this.revision = (this.revision ?? 0) + 1; // the region is ours to keep, not plotly's
    const modeBarButtons = [["lasso2d", "zoom2d", "pan2d", "resetScale2d", "toImage"]];
    const config = { modeBarButtons, displayModeBar: true, displaylogo: false, responsive: true };
    return Plotly.react(byId("plot"), [{ ...trace, selectedpoints: this.region?.points ?? null }], layout, config);
  }

  download() {
    const file = new Blob([this.region.indices.join("\n"), "\n"], { type: "text/plain" });
    create("a", { href: URL.createObjectURL(file), download: "indices.txt" }).click();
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
