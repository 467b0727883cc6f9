// Creates and edits shapes over an image, with a pointer or the keyboard. All positions are `[x, y]` fractions of the
// image's size.
import {
  ARROW_KEY_VECTORS,
  createElement,
  getDistancePx,
  getPointerPosition,
  querySelector,
  setRelativePosition,
} from "./dom.js";
import { drawShapes } from "./shape-overlay.js";
import { clampToUnitInterval, findMinimum, isJsonEqual, roundToDecimals } from "./utils.js";

export const MIN_POINT_COUNTS = { zone: 3, mask: 3, line: 2, floor: 4 };
const SNAP_DISTANCE_PX = 8;
const HIT_RADIUS_PX = { touch: 22, default: 12 };
const MIN_EDGE_FOR_MIDPOINT_PX = 48;
const MIN_VERTEX_SPACING_PX = 2;
const DRAG_THRESHOLD_PX = 3;
const DOUBLE_CLICK_INTERVAL_MS = 500;
const KEY_STEP_FRACTION = 0.005;
const DEFAULT_LINE = [
  [0.5, 0.3],
  [0.5, 0.7],
];
const DEFAULT_POLYGON = [
  [0.3, 0.7],
  [0.7, 0.7],
  [0.7, 0.3],
  [0.3, 0.3],
];

const normalizeCoordinate = (value) => roundToDecimals(clampToUnitInterval(value), 3);
const getHitRadiusPx = ({ pointerType }) => HIT_RADIUS_PX[pointerType] ?? HIT_RADIUS_PX.default;

/**
 * Edits `shapes` in the element `stage`. `onBeforeChange()` is called before each change, and `onChange()` after it.
 * `shouldLinkVertices()` returns whether a vertex that several zones share moves in all of them.
 */
export class ShapeEditor {
  shapes = [];
  selectedShape = null;
  selectedVertexIndex = null;
  /** This is true while a pointer press appends a vertex to the selected shape. */
  isDrawing = false;
  dragState = null;
  isDrawingGesture = false;
  lastPressMs = 0;

  constructor(stage, { onBeforeChange, onChange, shouldLinkVertices }) {
    Object.assign(this, { stage, onBeforeChange, onChange, shouldLinkVertices });
    stage.onpointerdown = (event) => this.handlePointerDown(event);
    stage.onpointermove = (event) => this.handlePointerMove(event);
    stage.onpointerup = stage.onpointercancel = () => {
      this.dragState = null;
    };
    stage.ondblclick = (event) => this.handleDoubleClick(event);
    stage.onkeydown = (event) => this.handleKeyDown(event);
    new ResizeObserver(() => this.renderShapes()).observe(stage);
  }

  /** Select `shape`. Drawing resumes if it has too few points, and ends otherwise. */
  selectShape(shape) {
    this.selectedShape = shape;
    this.selectedVertexIndex = null;
    this.isDrawing = Boolean(shape) && shape.points.length < MIN_POINT_COUNTS[shape.kind];
    this.onChange();
  }

  finishDrawing() {
    this.selectShape(this.selectedShape);
  }

  get canRemoveVertex() {
    if (this.selectedVertexIndex === null || this.isDrawing) return false;
    return this.selectedShape.points.length > MIN_POINT_COUNTS[this.selectedShape.kind];
  }

  removeVertex() {
    if (!this.canRemoveVertex) return;
    this.onBeforeChange();
    this.selectedShape.points.splice(this.selectedVertexIndex, 1);
    this.selectedVertexIndex = Math.max(0, this.selectedVertexIndex - 1);
    this.onChange();
  }

  applyDefaultPoints() {
    this.onBeforeChange();
    this.selectedShape.points = structuredClone(this.selectedShape.kind === "line" ? DEFAULT_LINE : DEFAULT_POLYGON);
    this.finishDrawing();
    querySelector(".handles button", this.stage).focus();
  }

  /** Return a handle for each vertex and, once drawing has ended, for the midpoint of each long enough edge. */
  getHandles() {
    const { kind, points = [] } = this.selectedShape ?? {};
    const allowsMidpoints = !this.isDrawing && kind !== "floor";
    return points.flatMap((position, index) => {
      const handles = [{ position, index, isMidpoint: false }];
      const nextPosition = points[(index + 1) % points.length];
      const hasEdge = kind !== "line" || index < points.length - 1;
      if (allowsMidpoints && hasEdge && this.getDistancePx(position, nextPosition) > MIN_EDGE_FOR_MIDPOINT_PX) {
        const midpoint = position.map((value, axis) => (value + nextPosition[axis]) / 2);
        handles.push({ position: midpoint, index, isMidpoint: true });
      }
      return handles;
    });
  }

  createHandleButton(handle) {
    const { position, index, isMidpoint } = handle;
    const button = createElement("button", {
      className: isMidpoint ? "midpoint" : "vertex",
      ariaLabel: `${isMidpoint ? "Add a corner after corner" : "Corner"} ${index + 1}`,
      handle,
    });
    button.classList.toggle("selected", !isMidpoint && index === this.selectedVertexIndex);
    if (this.selectedShape.kind === "floor") button.textContent = index + 1;
    return setRelativePosition(button, position);
  }

  renderShapes() {
    const handleContainer = querySelector(".handles", this.stage);
    const hadFocus = handleContainer.contains(document.activeElement);
    const options = { selectedShape: this.selectedShape, showNames: true };
    drawShapes(querySelector(".outlines", this.stage), this.shapes, options);
    handleContainer.replaceChildren(...this.getHandles().map((handle) => this.createHandleButton(handle)));
    if (hadFocus) {
      const button = querySelector(".selected", handleContainer) ?? querySelector("button", handleContainer);
      button?.focus({ preventScroll: true });
    }
  }

  getDistancePx(first, second) {
    return getDistancePx(first, second, this.stage);
  }

  /**
   * Snap `position` to a nearby vertex of another shape or to the image's border, so that zones can meet exactly.
   * `draggedPoints` are excluded as targets.
   */
  snapPosition(position, draggedPoints = []) {
    const nearbyVertex = this.shapes
      .filter((shape) => shape !== this.selectedShape)
      .flatMap((shape) => shape.points)
      .find((point) => !draggedPoints.includes(point) && this.getDistancePx(point, position) < SNAP_DISTANCE_PX);
    if (nearbyVertex) return [...nearbyVertex];
    const stageSize = [this.stage.clientWidth, this.stage.clientHeight];
    return position.map((value, axis) => {
      const isNearBorder = Math.min(value, 1 - value) * stageSize[axis] < SNAP_DISTANCE_PX;
      return normalizeCoordinate(isNearBorder ? Math.round(value) : value);
    });
  }

  /** Return the nearest handle within the hit radius of the pointer `event`, or null. */
  findHandle(event) {
    const pointerPosition = getPointerPosition(event, this.stage);
    const getHandleDistancePx = ({ position }) => this.getDistancePx(position, pointerPosition);
    const nearestHandle = findMinimum(this.getHandles(), getHandleDistancePx);
    return nearestHandle && getHandleDistancePx(nearestHandle) < getHitRadiusPx(event) ? nearestHandle : null;
  }

  /** Select the vertex of `handle`. A midpoint handle first becomes a new vertex. */
  activateHandle(handle) {
    if (handle.isMidpoint) this.splitEdge(handle);
    else this.selectedVertexIndex = handle.index;
  }

  handlePointerDown(event) {
    const isRepeatedPress = event.timeStamp - this.lastPressMs < DOUBLE_CLICK_INTERVAL_MS;
    this.isDrawingGesture = this.isDrawing || (this.isDrawingGesture && isRepeatedPress);
    this.lastPressMs = event.timeStamp;
    if (this.isDrawing) {
      this.appendVertex(event);
      return;
    }
    const handle = this.findHandle(event);
    if (!handle) {
      if (event.target.shape) this.selectShape(event.target.shape);
      return;
    }
    this.activateHandle(handle);
    this.dragState = {
      points: this.getLinkedPoints(this.selectedVertexIndex),
      hasChanged: handle.isMidpoint,
      startPosition: getPointerPosition(event, this.stage),
    };
    this.stage.setPointerCapture(event.pointerId);
    this.onChange();
  }

  /** Remove the vertex under the pointer, unless the double click began while drawing. */
  handleDoubleClick(event) {
    const handle = this.findHandle(event);
    if (handle && !handle.isMidpoint && !this.isDrawingGesture) this.removeVertex();
  }

  /** Append a vertex at the pointer, or close a polygon if the pointer is on its first vertex. */
  appendVertex(event) {
    const { kind, points } = this.selectedShape;
    const position = getPointerPosition(event, this.stage);
    const [firstPoint, ...otherPoints] = points;
    // The radius shrinks with the shape, so that a very small polygon can still be given more vertices.
    const halfDistancesPx = otherPoints.map((point) => this.getDistancePx(point, firstPoint) / 2);
    const closeRadiusPx = Math.min(getHitRadiusPx(event), ...halfDistancesPx);
    const hasFixedPointCount = ["line", "floor"].includes(kind);
    const canClose = !hasFixedPointCount && points.length >= MIN_POINT_COUNTS[kind];
    if (canClose && this.getDistancePx(position, firstPoint) < closeRadiusPx) {
      this.finishDrawing();
      return;
    }
    const newPoint = this.snapPosition(position);
    if (points.length && this.getDistancePx(newPoint, points.at(-1)) < MIN_VERTEX_SPACING_PX) return;
    this.onBeforeChange();
    points.push(newPoint);
    if (hasFixedPointCount && points.length === MIN_POINT_COUNTS[kind]) this.finishDrawing();
    else this.onChange();
  }

  handlePointerMove(event) {
    if (!this.dragState) return;
    const { points, hasChanged, startPosition } = this.dragState;
    const position = getPointerPosition(event, this.stage);
    if (!hasChanged) {
      if (this.getDistancePx(position, startPosition) < DRAG_THRESHOLD_PX) return;
      this.onBeforeChange();
      this.dragState.hasChanged = true;
    }
    this.movePoints(points, this.snapPosition(position, points));
  }

  movePoints(points, position) {
    for (const point of points) point.splice(0, 2, ...position);
    this.onChange();
  }

  /** Return the shapes that an edit applies to. Adjacent zones stay joined, or people in the gap would be missed. */
  getLinkedShapes() {
    const isLinked = this.selectedShape.kind === "zone" && this.shouldLinkVertices();
    return isLinked ? this.shapes.filter(({ kind }) => kind === "zone") : [this.selectedShape];
  }

  /** Return the points of the linked shapes that coincide with the selected shape's vertex `vertexIndex`. */
  getLinkedPoints(vertexIndex) {
    const vertex = this.selectedShape.points[vertexIndex];
    return this.getLinkedShapes().flatMap(({ points }) => points.filter((point) => isJsonEqual(point, vertex)));
  }

  /** Insert a vertex at a midpoint handle, in every linked shape that has the same edge. */
  splitEdge({ position, index }) {
    this.onBeforeChange();
    const getEdge = (points, startIndex) => [points[startIndex], points[(startIndex + 1) % points.length]];
    const selectedEdge = getEdge(this.selectedShape.points, index);
    const isSelectedEdge = (edge) => isJsonEqual(edge, selectedEdge) || isJsonEqual(edge.toReversed(), selectedEdge);
    for (const { points } of this.getLinkedShapes()) {
      const edgeIndex = points.findIndex((_, startIndex) => isSelectedEdge(getEdge(points, startIndex)));
      if (edgeIndex >= 0) points.splice(edgeIndex + 1, 0, position.map(normalizeCoordinate));
    }
    this.selectedVertexIndex = index + 1;
  }

  handleKeyDown(event) {
    const { handle } = event.target;
    const direction = ARROW_KEY_VECTORS[event.key];
    const isDeleteKey = ["Delete", "Backspace"].includes(event.key);
    if (!handle || !(direction || isDeleteKey || ["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    if (handle.isMidpoint && isDeleteKey) return;
    this.activateHandle(handle);
    if (direction) {
      if (!event.repeat) this.onBeforeChange();
      const step = KEY_STEP_FRACTION * (event.shiftKey ? 10 : 1);
      const vertex = this.selectedShape.points[this.selectedVertexIndex];
      const position = vertex.map((value, axis) => normalizeCoordinate(value + direction[axis] * step));
      this.movePoints(this.getLinkedPoints(this.selectedVertexIndex), position);
    } else if (isDeleteKey) {
      this.removeVertex();
    }
    this.onChange();
  }
}
