// The map of any state: computed from a small basis, and drawn as a surface and as projections.
"use strict";

const HAS_WEBGL = Boolean(document.createElement("canvas").getContext("webgl"));

/** Return the mean over `latents` of the weights of the changes, as `models/particle_maps.py` defines them. */
function changeWeights({ anchors, width, mixing, changes }, latents) {
  const shares = new Float64Array(anchors.length);
  for (const latent of latents) {
    const logits = anchors.map((anchor) => -squaredDistance(anchor, latent) / width ** 2 / 2);
    const highest = Math.max(...logits);
    const kernel = logits.map((logit) => Math.exp(logit - highest));
    const total = kernel.reduce((sum, value) => sum + value) * latents.length;
    kernel.forEach((value, anchor) => (shares[anchor] += value / total));
  }
  return changes.map((_, j) => shares.reduce((sum, share, anchor) => sum + share * mixing[anchor * changes.length + j], 0));
}

function squaredDistance(first, second) {
  return first.reduce((sum, value, axis) => sum + (value - second[axis]) ** 2, 0);
}

/** Return the mean map of `latents`, flat and indexed [z, y, x]. No latents give the consensus. */
function stateMap(maps, latents) {
  const density = Float32Array.from(maps.consensus);
  changeWeights(maps, latents).forEach((weight, j) => {
    const change = maps.changes[j];
    for (let voxel = 0; voxel < density.length; voxel++) density[voxel] += weight * change[voxel];
  });
  return density;
}

/** Contour a map by surface nets: a vertex in each cell that the surface cuts, and a quad for each cut edge. */
function isosurface(density, size, level) {
  const mesh = { x: [], y: [], z: [], i: [], j: [], k: [] };
  const strides = [1, size, size * size];
  const corners = [0, 1, 2, 3, 4, 5, 6, 7].map((bits) => (bits & 1) + ((bits >> 1) & 1) * size + (bits >> 2) * size * size);
  const vertices = new Int32Array(density.length);
  for (let cell = 0; cell < density.length - corners[7]; cell++) {
    const inside = density[cell] > level;
    if (corners.every((corner) => density[cell + corner] > level === inside)) continue;
    const place = strides.map((stride) => Math.floor(cell / stride) % size);
    if (place.includes(size - 1)) continue;
    const cuts = corners.flatMap((corner, bits) =>
      strides.flatMap((stride, axis) => {
        const [start, end] = [density[cell + corner], density[cell + corner + stride]];
        if ((bits >> axis) & 1 || start > level === end > level) return [];
        return [[0, 1, 2].map((other) => (other === axis ? (level - start) / (end - start) : (bits >> other) & 1))];
      }),
    );
    vertices[cell] = mesh.x.length;
    [mesh.x, mesh.y, mesh.z].forEach((values, axis) =>
      values.push(place[axis] + cuts.reduce((sum, cut) => sum + cut[axis], 0) / cuts.length),
    );
    strides.forEach((stride, axis) => {
      const [u, v] = inside ? [(axis + 1) % 3, (axis + 2) % 3] : [(axis + 2) % 3, (axis + 1) % 3];
      if (density[cell + stride] > level === inside || !place[u] || !place[v]) return;
      const [a, b, c, d] = [0, strides[u], strides[u] + strides[v], strides[v]].map((back) => vertices[cell - back]);
      mesh.i.push(a, a);
      mesh.j.push(b, c);
      mesh.k.push(c, d);
    });
  }
  return mesh;
}

/** Return how squarely each vertex of a mesh faces the camera, from 0 to 1. plotly's own light does not follow it. */
function shading({ x, y, z, i, j, k }, { eye, center }) {
  const normals = [x, y, z].map(() => new Float32Array(x.length));
  i.forEach((a, face) => {
    const [u, v] = [j[face], k[face]].map((corner) => [x, y, z].map((values) => values[corner] - values[a]));
    normals.forEach((normal, axis) => {
      const [p, q] = [(axis + 1) % 3, (axis + 2) % 3];
      for (const corner of [a, j[face], k[face]]) normal[corner] += u[p] * v[q] - u[q] * v[p];
    });
  });
  const view = [..."xyz"].map((axis) => eye[axis] - center[axis]);
  return x.map((_, vertex) => {
    const normal = normals.map((values) => values[vertex]);
    const facing = normal.reduce((sum, value, axis) => sum + value * view[axis], 0);
    return Math.abs(facing) / (Math.hypot(...normal) * Math.hypot(...view) || 1);
  });
}

const firstCamera = () => ({ eye: { x: 0.3, y: -1.1, z: 0.2 }, up: { x: 0, y: 0, z: 1 }, center: { x: 0, y: 0, z: 0 } });

/** Surfaces that share one camera, which outlasts a change of map. */
class Surfaces {
  constructor(frame, size) {
    Object.assign(this, { size, camera: firstCamera(), elements: new Set() });
    const scroll = (event) => {
      event.stopPropagation(); // plotly would keep the page from scrolling
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(event.deltaY > 0 ? 1.1 : 1 / 1.1);
    };
    frame.addEventListener("wheel", scroll, { capture: true, passive: false });
  }

  async draw(element, density, level, [dark, bright]) {
    if (!HAS_WEBGL) {
      element.textContent = "This browser has no WebGL, so the map cannot be turned. Its projections are below.";
      return;
    }
    const axis = () => ({ visible: false, range: [0, this.size - 1], showspikes: false });
    const mesh = isosurface(density, this.size, level);
    const lighting = { ambient: 1, diffuse: 0, specular: 0, fresnel: 0 };
    const colours = { intensity: shading(mesh, this.camera), cmin: 0, cmax: 1, colorscale: [[0, dark], [1, bright]] };
    const trace = { type: "mesh3d", ...mesh, ...colours, lighting, showscale: false, hoverinfo: "skip" };
    const axes = { xaxis: axis(), yaxis: axis(), zaxis: axis(), aspectmode: "cube" };
    const scene = { ...axes, dragmode: "orbit", hovermode: false, camera: structuredClone(this.camera) };
    const layout = { scene, margin: { l: 0, r: 0, t: 0, b: 0 } };
    await Plotly.react(element, [trace], layout, { displayModeBar: false, responsive: true, scrollZoom: false });
    if (this.elements.has(element)) return;
    this.elements.add(element);
    element.on("plotly_relayout", (change) => change["scene.camera"] && this.look(change["scene.camera"]));
  }

  /** Move the camera of every surface, and the light with it. */
  look(camera) {
    if (JSON.stringify(camera) === JSON.stringify(this.camera)) return;
    this.camera = structuredClone(camera);
    const update = (element) =>
      Plotly.update(element, { intensity: [shading(element.data[0], camera)] }, { "scene.camera": structuredClone(camera) });
    return Promise.all([...this.elements].filter((element) => !element.hidden).map(update));
  }

  zoom(factor) {
    const { eye, center } = this.camera;
    const moved = Object.fromEntries([..."xyz"].map((axis) => [axis, center[axis] + factor * (eye[axis] - center[axis])]));
    return this.look({ ...this.camera, eye: moved });
  }
}

/** Return a map as an MRC2014 file of 32-bit floats. */
function mrcFile(density, { size, pixelSize, origin }) {
  const header = new ArrayBuffer(1024);
  const [integers, floats] = [new Int32Array(header), new Float32Array(header)];
  const mean = density.reduce((sum, value) => sum + value, 0) / density.length;
  const variance = density.reduce((sum, value) => sum + (value - mean) ** 2, 0) / density.length;
  integers.set([size, size, size, 2, 0, 0, 0, size, size, size]);
  floats.fill(size * pixelSize, 10, 13).fill(90, 13, 16).fill(origin, 49, 52);
  integers.set([1, 2, 3], 16);
  floats.set([density.reduce((a, b) => Math.min(a, b)), density.reduce((a, b) => Math.max(a, b)), mean], 19);
  [integers[22], integers[27], floats[54]] = [1, 20140, Math.sqrt(variance)];
  new Uint8Array(header).set([...new TextEncoder().encode("MAP "), 0x44, 0x44], 208);
  return new Blob([header, density]);
}

/** Draw the sums along z, y and x, with y or z upwards. */
function drawProjections(element, density, size) {
  const sums = [0, 1, 2].map(() => new Float32Array(size * size));
  for (let z = 0, voxel = 0; z < size; z++)
    for (let y = 0; y < size; y++)
      for (let x = 0; x < size; x++, voxel++) {
        sums[0][(size - 1 - y) * size + x] += density[voxel];
        sums[1][(size - 1 - z) * size + x] += density[voxel];
        sums[2][(size - 1 - z) * size + y] += density[voxel];
      }
  const highest = Math.max(...sums.map((sum) => Math.max(...sum)));
  const canvases = sums.map((sum, axis) => {
    const canvas = Object.assign(document.createElement("canvas"), { width: size, height: size, title: `Along ${"zyx"[axis]}` });
    const image = new ImageData(size, size);
    image.data.forEach((_, byte) => (image.data[byte] = byte % 4 === 3 ? 255 : (255 * sum[byte >> 2]) / highest));
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  });
  element.replaceChildren(...canvases);
}
