// Draws shapes over an image. A shape has a `kind` (zone, mask, line or floor) and `points`, which are `[x, y]`
// fractions of the image's size.
import { createElement, createSvgElement, setRelativePosition } from "./dom.js";
import { computeGridLines } from "./ground-plane.js";

const PALETTE = ["#4cc9f0", "#c3a6ff", "#7ee2a8", "#ff9ecd", "#ffd166", "#8fb3ff"];
const FIXED_COLORS = { mask: "#c8d0dc", floor: "#ffffff" };

/** Return a Map from each of `shapes` to its color. Zones and lines cycle through the palette. */
export function assignShapeColors(shapes) {
  const paletteShapes = shapes.filter(({ kind }) => !FIXED_COLORS[kind]);
  const getColor = (shape) => FIXED_COLORS[shape.kind] ?? PALETTE[paletteShapes.indexOf(shape) % PALETTE.length];
  return new Map(shapes.map((shape) => [shape, getColor(shape)]));
}

function computeCentroid(points) {
  return [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
}

/** Replace the content of `container` with `shapes`. Each outline element refers to its shape as `shape`. */
export function drawShapes(container, shapes, { selectedShape, showNames = false } = {}) {
  const colors = assignShapeColors(shapes);
  const outlines = [];
  const labels = [];
  for (const shape of shapes.filter(({ points }) => points.length)) {
    const { kind, points } = shape;
    const color = colors.get(shape);
    const isSelected = shape === selectedShape;
    if (kind === "floor" && isSelected) {
      for (const line of computeGridLines(points, shape.groundPoints)) {
        outlines.push(createSvgElement("polyline", { points: line.join(" "), class: "grid", color }));
      }
    }
    const className = [kind, isSelected && "selected", shape.isRaised && "raised"].filter(Boolean).join(" ");
    const tag = kind === "line" ? "polyline" : "polygon";
    outlines.push(
      Object.assign(createSvgElement(tag, { points: points.join(" "), class: className, color }), { shape }),
    );
    if (kind === "line" && points.length > 1) labels.push(createDirectionArrow(points, container, color));
    if (showNames && kind !== "floor") labels.push(createNameLabel(shape, color));
  }
  const overlay = createSvgElement("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, ...outlines);
  container.replaceChildren(overlay, ...labels);
}

/** Add a dot at each of `heads` to `container`, in which `drawShapes` has drawn. */
export function drawHeads(container, heads) {
  // Each head is a segment of zero length, which the round line cap draws as a dot.
  const pathData = heads.map(([x, y]) => `M${x} ${y}h0`).join("");
  container.firstElementChild.append(
    createSvgElement("path", { d: pathData, class: "heads border" }),
    createSvgElement("path", { d: pathData, class: "heads" }),
  );
}

/**
 * Create an arrow across the middle segment of a line, in the direction that counts as "in".
 * For a line that is drawn downwards, this direction is left to right.
 */
function createDirectionArrow(points, { clientWidth, clientHeight }, color) {
  const startIndex = Math.floor((points.length - 2) / 2);
  const segment = points.slice(startIndex, startIndex + 2);
  const [[ax, ay], [bx, by]] = segment;
  const path = createSvgElement("path", { d: "M2 13H24M17 7l7 6-7 6" });
  const arrow = createSvgElement("svg", { viewBox: "0 0 26 26", class: "arrow", color }, path);
  arrow.style.rotate = `${Math.atan2((ax - bx) * clientWidth, (by - ay) * clientHeight)}rad`;
  return setRelativePosition(arrow, computeCentroid(segment));
}

function createNameLabel({ kind, name, points }, color) {
  // A line's label is weighted towards its first point, so that it does not cover the arrow.
  const position = computeCentroid(kind === "line" ? [...points, points[0], points[0]] : points);
  const label = createElement("span", { className: "label", textContent: name });
  label.style.color = color;
  return setRelativePosition(label, position);
}
