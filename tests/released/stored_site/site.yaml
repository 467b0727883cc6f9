device: stored
state_dir: state
cameras:
  hall:
    source: demo
    loop: true
    max_fps: 7
    size: 384x288
    second_opinion: false
    zones:
      west: {polygon: [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}
    lines:
      door: {points: [[0.45, 0.1], [0.45, 0.9]]}
  yard: {source: "${CAMERA}", size: 192x144, second_opinion: false}
occupancy:
  inside: {lines: [hall/door]}
alarms:
  busy: {watch: hall, above: 0.5, clear_below: 0.01, hold_s: 0}
outputs:
  history: {path: history.db, interval_s: 1, keep_days: 3650}
  web: {port: 0}
