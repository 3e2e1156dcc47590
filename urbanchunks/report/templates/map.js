// The report's map. Leaflet's coordinates are (row, column) in cells, from the grid's top left.
// So the south-west corner of a Leaflet `bounds` is its top left.
"use strict";
(() => {
  const TILE_PX = 256;
  const SAMPLES = 2; // along each pixel of the page, which smooths overviews and suits fine screens
  const LARGEST_CELL_PX = 48;
  const FILLED_SHARE = 0.97; // of the box, by the whole grid, as for #still in page.css
  const SCALE_BAR_PX = 140;
  const PRINT_PX = 640; // the printed map's longer side, for laying out its names and scale bar
  const PRINT_SAMPLES = 2.5; // 240 dpi
  const MIN_NAMED_RADIUS_PX = 5; // of a zone's inscribed circle
  const OUTLINE_STYLE = { color: "#111", weight: 1.5 };
  const CASING_STYLE = { color: "#fff", weight: 4 };

  const box = document.getElementById("map");
  const readout = document.getElementById("readout");
  const viewer = JSON.parse(document.getElementById("map-data").textContent);
  const { grid, zones } = viewer;
  const whole = L.latLngBounds([0, 0], [grid.rows, grid.columns]);
  const cellSize = L.point(grid.cell_x, grid.cell_y);

  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  // Leaflet takes a string for HTML, so names reach it only inside an element.
  const plain = (text) => createElement("span", { textContent: text });
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const getSpan = (bounds) => L.point(bounds.getEast() - bounds.getWest(), bounds.getNorth() - bounds.getSouth());
  const toPercent = (fraction) => `${100 * fraction}%`;

  async function inflate(text, side) {
    const letters = atob(text);
    const packed = new Uint8Array(letters.length);
    for (let at = 0; at < packed.length; at++) packed[at] = letters.charCodeAt(at);
    const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
    const bytes = await new Response(stream).arrayBuffer();
    return bytes.byteLength > side * side ? new Uint16Array(bytes) : new Uint8Array(bytes);
  }

  function pixelsOf(level, key) {
    level.inflated ??= {};
    return (level.inflated[key] ??= inflate(level.tiles[key], level.side));
  }

  // The canvas pixels along one axis, grouped by the tile that they fall in, with their place in it.
  function runs(first, cellsPerPixel, pixelCount, cells, level) {
    const found = new Map();
    for (let pixel = 0; pixel < pixelCount; pixel++) {
      const cell = first + (pixel + 0.5) * cellsPerPixel;
      if (cell < 0 || cell >= cells) continue;
      const place = Math.floor(cell / level.step);
      const tile = Math.floor(place / level.side);
      if (!found.has(tile)) found.set(tile, { start: pixel, places: [] });
      found.get(tile).places.push(place % level.side);
    }
    return found;
  }

  async function paint(canvas, layer, colours, topLeft, bottomRight) {
    const { width, height } = canvas;
    const down = (bottomRight.lat - topLeft.lat) / height;
    const across = (bottomRight.lng - topLeft.lng) / width;
    const wanted = Math.min(down, across) * Math.SQRT2;
    const base = layer.levels.findLast((level) => level.step <= wanted) ?? layer.levels[0];
    const image = new ImageData(width, height);
    const out = new Uint32Array(image.data.buffer);
    for (const level of layer.crops && wanted < base.step ? [base, layer.crops] : [base]) {
      const columnRuns = runs(topLeft.lng, across, width, grid.columns, level);
      for (const [i, rows] of runs(topLeft.lat, down, height, grid.rows, level)) {
        for (const [j, { start, places }] of columnRuns) {
          if (!level.tiles[`${i},${j}`]) continue;
          const pixels = await pixelsOf(level, `${i},${j}`);
          rows.places.forEach((row, y) => {
            const from = row * level.side;
            const to = (rows.start + y) * width + start;
            for (let x = 0; x < places.length; x++) out[to + x] = colours[pixels[from + places[x]]];
          });
        }
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  function coloursOf(layer) {
    const colours = new Uint32Array(1 << 16);
    new Uint8Array(colours.buffer).set(layer.palette.flatMap((rgb) => [...rgb, 255]));
    return colours;
  }

  function picture(map, layer, colours, options) {
    const Picture = L.GridLayer.extend({
      paint: (canvas, topLeft, bottomRight) => paint(canvas, layer, colours, topLeft, bottomRight),
      createTile(at, done) {
        const side = TILE_PX * SAMPLES;
        const canvas = createElement("canvas", { width: side, height: side });
        const corner = (more) => map.unproject(at.add([more, more]).multiplyBy(TILE_PX), at.z);
        this.paint(canvas, corner(0), corner(1)).then(() => done(null, canvas));
        return canvas;
      },
    });
    const zooms = { minZoom: map.getMinZoom(), maxZoom: map.getMaxZoom() };
    return new Picture({ tileSize: TILE_PX, bounds: whole, ...zooms, ...options });
  }

  // Zoom 0 just holds the whole grid, so that every zoom is a whole number and tiles meet exactly.
  function emptyMap() {
    const fit = FILLED_SHARE * Math.min(
      box.clientWidth / (grid.columns * grid.cell_x),
      box.clientHeight / (grid.rows * grid.cell_y),
    );
    const transformation = new L.Transformation(fit * grid.cell_x, 0, fit * grid.cell_y, 0);
    const map = L.map(box, {
      crs: { ...L.CRS.Simple, transformation },
      minZoom: -1,
      maxZoom: Math.max(1, Math.round(Math.log2(LARGEST_CELL_PX / (fit * grid.cell_x)))),
      maxBounds: whole.pad(0.5),
      attributionControl: false,
      preferCanvas: true,
      fadeAnimation: false,
      trackResize: false,
    });
    return map.setView(whole.getCenter(), 0);
  }

  function addPictures(map) {
    const colours = coloursOf(viewer.labels);
    const all = colours.slice();
    const labels = picture(map, viewer.labels, colours, { zIndex: 1 }).addTo(map);
    labels.once("load", () => document.getElementById("still")?.remove());
    const control = L.control.layers({}, { Labels: labels }, { collapsed: false, autoZIndex: false });
    if (viewer.hillshade) {
      const options = { zIndex: 3, className: "shading" };
      control.addOverlay(picture(map, viewer.hillshade, coloursOf(viewer.hillshade), options), "Hillshade");
    }
    if (viewer.uncertainty) {
      const layer = picture(map, viewer.uncertainty, coloursOf(viewer.uncertainty), { zIndex: 2 });
      control.addOverlay(layer, "Uncertainty (dark)");
    }
    for (const tick of document.querySelectorAll("input[data-label]")) {
      tick.addEventListener("change", () => {
        colours[tick.dataset.label] = tick.checked ? all[tick.dataset.label] : 0;
        labels.redraw();
        map.fire("labelschange");
      });
    }
    return viewer.hillshade || viewer.uncertainty || zones.length ? control.addTo(map) : control;
  }

  // Leaflet's own bar stops at 1 m, and cells can be smaller.
  function measureScaleBar(columnsPerPixel) {
    const metresPerPixel = grid.cell_x * grid.unit_m * columnsPerPixel;
    const maxMetres = metresPerPixel * SCALE_BAR_PX;
    const power = 10 ** Math.floor(Math.log10(maxMetres));
    const metres = Number(([5, 2, 1].find((n) => n * power <= maxMetres) * power).toPrecision(1));
    const text = metres >= 1000 ? `${metres / 1000} km` : `${metres} m`;
    return { widthPx: metres / metresPerPixel, text };
  }

  function addScaleBar(map) {
    const bar = L.DomUtil.create("div", "scale-bar");
    L.extend(L.control({ position: "bottomleft" }), { onAdd: () => bar }).addTo(map);
    const update = () => {
      const { widthPx, text } = measureScaleBar(1 / map.project([0, 1]).x);
      bar.style.width = `${widthPx}px`;
      bar.textContent = text;
    };
    map.on("zoomend", update);
    update();
  }

  async function describe({ lat: row, lng: column }) {
    if (row < 0 || column < 0 || row >= grid.rows || column >= grid.columns) return "";
    const { crops, levels } = viewer.labels;
    const places = (level) => [row, column].map((cell) => Math.floor(cell / level.step));
    const key = (level) => places(level).map((place) => Math.floor(place / level.side)).join();
    const level = crops?.tiles[key(crops)] ? crops : levels[0];
    const [i, j] = places(level).map((place) => place % level.side);
    const pixels = level.tiles[key(level)] ? await pixelsOf(level, key(level)) : [];
    const digits = Math.max(0, Math.ceil(-Math.log10(grid.cell_x / 2)));
    const x = (grid.west + (Math.floor(column) + 0.5) * grid.cell_x).toFixed(digits);
    const y = (grid.north - (Math.floor(row) + 0.5) * grid.cell_y).toFixed(digits);
    const name = viewer.names[pixels[i * level.side + j]] ?? "no data";
    return `${name} ${level.step > 1 ? "near" : "at"} ${x}, ${y}`;
  }

  function addReadout(map) {
    let latest = 0;
    map.on("mousemove click", async (event) => {
      const own = ++latest;
      const text = await describe(event.latlng);
      if (own === latest) readout.textContent = text;
    });
    map.on("movestart", () => (readout.textContent = ""));
  }

  function show(map, bounds) {
    map.fitBounds(bounds);
    box.scrollIntoView({ block: "nearest" });
  }

  function addPlaces(map) {
    const places = viewer.places.map(([row, column, rows, columns], number) => {
      const end = [Math.min(row + rows, grid.rows), Math.min(column + columns, grid.columns)];
      const bounds = L.latLngBounds([row, column], end);
      const icon = L.divIcon({ html: plain(number + 1), className: "place", iconSize: [22, 22] });
      L.marker([row, column], { icon }).on("click", () => show(map, bounds)).addTo(map);
      if (viewer.labels.crops) {
        L.rectangle(bounds, { color: "#111", weight: 2, fill: false, interactive: false }).addTo(map);
      }
      return bounds;
    });
    for (const button of document.querySelectorAll("button[data-place]")) {
      button.addEventListener("click", () => show(map, places[button.dataset.place] ?? whole));
    }
    if (viewer.sparse && places.length) map.fitBounds(places[0], { animate: false });
  }

  function addZones(map, control) {
    const shapes = zones.map(({ name, rings }) => {
      const points = rings.map((ring) => ring.map(([column, row]) => [row, column]));
      return L.polygon(points, { ...OUTLINE_STYLE, fillOpacity: 0 }).bindTooltip(plain(name), { sticky: true });
    });
    const drawn = shapes.filter((shape) => !shape.isEmpty());
    const casing = { ...CASING_STYLE, fill: false, interactive: false };
    const casings = drawn.map((shape) => L.polygon(shape.getLatLngs(), casing));
    const outlines = L.layerGroup([...casings, ...drawn]).addTo(map);
    control.addOverlay(outlines, "Zones");
    let chosen = null;
    for (const button of document.querySelectorAll("button[data-zone]")) {
      button.addEventListener("click", () => {
        chosen?.setStyle(OUTLINE_STYLE);
        chosen = shapes[button.dataset.zone].setStyle({ color: "#0050ff", weight: 4 }).bringToFront();
        show(map, chosen.getBounds());
      });
    }
    return outlines;
  }

  // Return the names to draw in an image of `bounds` that has `size` pixels, with their positions
  // as fractions of it. Larger zones take precedence, and no name overlaps another, an edge or
  // one of the pixel bounds `obstacles`.
  function layOutNames(bounds, size, obstacles) {
    const context = createElement("canvas").getContext("2d");
    context.font = "600 11px system-ui, sans-serif"; // as .zone-names in page.css
    const scale = size.unscaleBy(getSpan(bounds));
    const isInView = ({ circle }) => circle && bounds.contains([circle[1], circle[0]]);
    const candidates = zones.filter(isInView).sort((a, b) => b.circle[2] - a.circle[2]);
    const [names, occupied] = [[], [...obstacles]];
    for (const { name, circle: [column, row, radius] } of candidates) {
      if (radius * scale.x < MIN_NAMED_RADIUS_PX) break;
      const half = L.point(context.measureText(name).width / 2 + 4, 9);
      if (2 * half.x > size.x) continue;
      const { x, y } = L.point(column - bounds.getWest(), row - bounds.getSouth()).scaleBy(scale);
      const centre = L.point(clamp(x, half.x, size.x - half.x), clamp(y, half.y, size.y - half.y));
      const extent = L.bounds(centre.subtract(half), centre.add(half));
      if (occupied.some((other) => other.overlaps(extent))) continue;
      occupied.push(extent);
      names.push({ name, position: centre.unscaleBy(size) });
    }
    return names;
  }

  function createNames(bounds, size, obstacles = []) {
    const container = createElement("div", { className: "zone-names" });
    for (const { name, position } of layOutNames(bounds, size, obstacles)) {
      const element = container.appendChild(plain(name));
      Object.assign(element.style, { left: toPercent(position.x), top: toPercent(position.y) });
    }
    return container;
  }

  function getPixelBounds(element) {
    const [{ left, top, right, bottom }, { x, y }] = [element, box].map((e) => e.getBoundingClientRect());
    return L.bounds([left - x, top - y], [right - x, bottom - y]);
  }

  function addNames(map, control) {
    const layer = L.layerGroup().addTo(map);
    control.addOverlay(layer, "Zone names");
    const update = () => {
      const [bounds, size] = [map.getBounds(), map.getSize()];
      const html = createNames(bounds, size, [...box.querySelectorAll(".leaflet-control")].map(getPixelBounds));
      const icon = L.divIcon({ html, className: "", iconSize: size, iconAnchor: [0, 0] });
      const options = { icon, interactive: false, keyboard: false };
      layer.clearLayers().addLayer(L.marker(bounds.getSouthWest(), options));
    };
    map.on("moveend", update).on("zoomstart", () => layer.clearLayers());
    update();
    return layer;
  }

  // The cells in view or, until the user zooms in, all of them whatever the window's size.
  function getPrintBounds(map) {
    const view = map.getBounds();
    if (map.getZoom() <= 0 || !view.overlaps(whole)) return whole;
    const corners = [view.getSouthWest(), view.getNorthEast()];
    return L.latLngBounds(corners.map(({ lat, lng }) => [clamp(lat, 0, grid.rows), clamp(lng, 0, grid.columns)]));
  }

  // Each side becomes at least half the other, which leaves room for names and the scale bar.
  function padNarrowBounds(bounds) {
    const { x, y } = getSpan(bounds).scaleBy(cellSize);
    const half = L.point(Math.max(x, y / 2), Math.max(y, x / 2)).unscaleBy(cellSize).divideBy(2);
    const { lat: row, lng: column } = bounds.getCenter();
    return L.latLngBounds([row - half.y, column - half.x], [row + half.y, column + half.x]);
  }

  function listPictures(map) {
    const pictures = [];
    map.eachLayer((layer) => layer.paint && pictures.push(layer));
    return pictures.sort((a, b) => a.options.zIndex - b.options.zIndex);
  }

  function drawOutlines(canvas, bounds) {
    const scale = L.point(canvas.width, canvas.height).unscaleBy(getSpan(bounds));
    const context = Object.assign(canvas.getContext("2d"), { lineJoin: "round" });
    for (const ring of zones.flatMap(({ rings }) => rings)) {
      ring.forEach(([column, row], index) => {
        const point = [(column - bounds.getWest()) * scale.x, (row - bounds.getSouth()) * scale.y];
        context[index ? "lineTo" : "moveTo"](...point);
      });
    }
    for (const { color, weight } of [CASING_STYLE, OUTLINE_STYLE]) {
      Object.assign(context, { strokeStyle: color, lineWidth: weight * PRINT_SAMPLES }).stroke();
    }
  }

  // Leaflet cannot lay itself out for paper, so printing uses a figure that scales to any page.
  function createPrintFigure(map, zoneLayers) {
    const cells = getPrintBounds(map);
    const bounds = padNarrowBounds(cells);
    const extent = getSpan(bounds).scaleBy(cellSize);
    const size = extent.multiplyBy(PRINT_PX / Math.max(extent.x, extent.y));
    const figure = createElement("div", { id: "print-map", className: "map print-only" });
    figure.style.setProperty("--aspect-ratio", size.x / size.y);
    const { x: width, y: height } = size.multiplyBy(PRINT_SAMPLES).ceil();
    const addCanvas = (className) => figure.appendChild(createElement("canvas", { width, height, className }));
    const placeholder = cells === whole && document.getElementById("still");
    const image = placeholder && figure.appendChild(createElement("img", { src: placeholder.src }));
    const painting = listPictures(map).map((layer) =>
      layer.paint(addCanvas(layer.options.className), bounds.getSouthWest(), bounds.getNorthEast()),
    );
    if (image) Promise.all(painting).then(() => image.remove());
    const [hasOutlines, hasNames] = zoneLayers.map((layer) => map.hasLayer(layer));
    if (hasOutlines) drawOutlines(addCanvas(""), bounds);
    if (hasNames) figure.append(createNames(bounds, size));
    const { widthPx, text } = measureScaleBar(getSpan(bounds).x / size.x);
    const bar = figure.appendChild(createElement("div", { className: "scale-bar", textContent: text }));
    bar.style.width = toPercent(widthPx / size.x);
    return figure;
  }

  // Painting is asynchronous and `beforeprint` cannot wait, so the figure follows every change.
  function addPrintFigure(map, zoneLayers) {
    const update = () => {
      document.getElementById("print-map")?.remove();
      box.after(createPrintFigure(map, zoneLayers));
    };
    map.on("moveend overlayadd overlayremove labelschange", update);
    update();
  }

  // The box has no size while it is printed, or in a notebook that loads the page hidden.
  let map = null;
  function start() {
    if (!box.clientWidth) return;
    if (map) return map.invalidateSize();
    map = emptyMap();
    const control = addPictures(map);
    addScaleBar(map);
    const zoneLayers = zones.length ? [addZones(map, control), addNames(map, control)] : [];
    addReadout(map);
    addPlaces(map);
    addPrintFigure(map, zoneLayers);
  }
  start();
  new ResizeObserver(start).observe(box);
})();
