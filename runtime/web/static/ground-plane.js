// Ground plane calibration from four floor points. `imagePoints` are their positions as fractions of the image's size,
// and `groundPoints` are their positions on the floor in metres.
import { roundToDecimals } from "./utils.js";

/** The point indices of each distance: the four sides, then a diagonal. A rectangle needs only the first two. */
export const DISTANCE_PAIRS = [
  [0, 1],
  [1, 2],
  [2, 3],
  [3, 0],
  [0, 2],
];
const RECTANGLE_TOLERANCE_M = 0.005;
const GRID_MARGIN_CELLS = 4;
const MAX_GRID_CELLS_PER_AXIS = 150;
// Points with a smaller homogeneous coordinate w are near or beyond the horizon.
const MIN_HOMOGENEOUS_W = 0.02;

/** Return the distances of `DISTANCE_PAIRS` in metres. For a rectangle, all but the first two are null. */
export function computeDistances(groundPoints) {
  const distances = DISTANCE_PAIRS.map((pair) => {
    const [[ax, ay], [bx, by]] = pair.map((index) => groundPoints[index]);
    return Math.hypot(ax - bx, ay - by);
  });
  const [side12, side23, side34, side41, diagonal] = distances;
  const deviation =
    Math.abs(side12 - side34) + Math.abs(side23 - side41) + Math.abs(Math.hypot(side12, side23) - diagonal);
  const isRectangle = deviation < RECTANGLE_TOLERANCE_M;
  return distances.map((distance, index) => (isRectangle && index > 1 ? null : roundToDecimals(distance, 2)));
}

/** Return the angle in radians between two sides of a triangle, by the law of cosines. */
function computeAngle(firstSide, secondSide, oppositeSide) {
  return Math.acos((firstSide ** 2 + secondSide ** 2 - oppositeSide ** 2) / (2 * firstSide * secondSide));
}

function convertPolarToCartesian(radius, angle) {
  return [Math.cos(angle), Math.sin(angle)].map((component) => roundToDecimals(component * radius, 3));
}

/** Return the ground points for the distances of `DISTANCE_PAIRS`, or throw an Error if they are inconsistent. */
export function computeGroundPoints([side12, side23, side34, side41, diagonal]) {
  if (!side12 || !side23) throw new Error("Give the distances from 1 to 2 and from 2 to 3.");
  if (!side34 && !side41 && !diagonal)
    return [
      [0, 0],
      [side12, 0],
      [side12, side23],
      [0, side23],
    ];
  if (!side34 || !side41 || !diagonal)
    throw new Error("Give all five distances, or for a rectangle only the first two.");
  const thirdPointAngle = computeAngle(side12, diagonal, side23);
  const fourthPointAngle = thirdPointAngle + computeAngle(diagonal, side41, side34);
  const groundPoints = [
    [0, 0],
    convertPolarToCartesian(side12, 0),
    convertPolarToCartesian(diagonal, thirdPointAngle),
    convertPolarToCartesian(side41, fourthPointAngle),
  ];
  if (groundPoints.flat().some(Number.isNaN) || !isConvex(groundPoints)) {
    throw new Error("No four corners have these distances. Measure them again.");
  }
  return groundPoints;
}

/** Return whether four `points`, taken in order, form a strictly convex quadrilateral. */
export function isConvex(points) {
  const orientations = points.map(([ax, ay], index) => {
    const [bx, by] = points[(index + 1) % 4];
    const [cx, cy] = points[(index + 2) % 4];
    return Math.sign((bx - ax) * (cy - ay) - (by - ay) * (cx - ax));
  });
  return orientations.every((orientation) => orientation && orientation === orientations[0]);
}

const computeDotProduct = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);
const computeCrossProduct = ([ax, ay, az], [bx, by, bz]) => [ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx];
const toHomogeneous = (point) => [...point, 1];

/** Return the barycentric coordinates of `point` in the triangle of the first three `vertices`. */
function computeBarycentricWeights(vertices, point) {
  const [a, b, c] = vertices.map(toHomogeneous);
  const determinant = computeDotProduct(a, computeCrossProduct(b, c));
  const normals = [computeCrossProduct(b, c), computeCrossProduct(c, a), computeCrossProduct(a, b)];
  return normals.map((normal) => computeDotProduct(normal, toHomogeneous(point)) / determinant);
}

/** Apply the ground-to-image homography to `point`. Return `[x, y, w]`, where w is positive below the horizon. */
function projectToImage(imagePoints, groundPoints, point) {
  const imageScales = computeBarycentricWeights(imagePoints, imagePoints[3]);
  const groundScales = computeBarycentricWeights(groundPoints, groundPoints[3]);
  const weights = computeBarycentricWeights(groundPoints, point).map(
    (weight, index) => (weight * imageScales[index]) / groundScales[index],
  );
  const basis = imagePoints.slice(0, 3).map(toHomogeneous);
  return [0, 1, 2].map((axis) =>
    computeDotProduct(
      weights,
      basis.map((vertex) => vertex[axis]),
    ),
  );
}

/** Return the image endpoints of the lines of a floor grid. The spacing is 1 m, or a power of ten on a large floor. */
export function computeGridLines(imagePoints, groundPoints) {
  if (imagePoints.length < 4 || !groundPoints || !isConvex(imagePoints)) return [];
  const ranges = [0, 1].map((axis) => {
    const coordinates = groundPoints.map((point) => point[axis]);
    return [Math.min(...coordinates), Math.max(...coordinates)];
  });
  const extentM = Math.max(...ranges.map(([minimum, maximum]) => maximum - minimum));
  const spacingM = 10 ** Math.max(0, Math.ceil(Math.log10(extentM / MAX_GRID_CELLS_PER_AXIS)));
  const [xs, ys] = ranges.map(([minimum, maximum]) => {
    const firstIndex = Math.floor(minimum / spacingM) - GRID_MARGIN_CELLS;
    const lastIndex = Math.ceil(maximum / spacingM) + GRID_MARGIN_CELLS;
    return Array.from({ length: lastIndex - firstIndex + 1 }, (_, offset) => (firstIndex + offset) * spacingM);
  });
  const groundLines = [...xs.map((x) => ys.map((y) => [x, y])), ...ys.map((y) => xs.map((x) => [x, y]))];
  return groundLines.flatMap((line) => {
    const visiblePoints = line
      .map((point) => projectToImage(imagePoints, groundPoints, point))
      .filter(([, , w]) => w > MIN_HOMOGENEOUS_W)
      .map(([x, y, w]) => [x / w, y / w]);
    return visiblePoints.length > 1 ? [[visiblePoints[0], visiblePoints.at(-1)]] : [];
  });
}
