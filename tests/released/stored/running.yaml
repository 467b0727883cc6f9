# The site that left the history, the CSV and the alarm state. Its webhook was down.
device: board
precision: fp32
smoothing_s: 0
state_dir: .
cameras:
  Campus:
    source: ${CAMERA}
    max_fps: 4
    size: 384x288
    area_m2: 200
    zones:
      West: {polygon: [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}
groups:
  All: [Campus]
alarms:
  Busy: {watch: All, above: 0.5, hold_s: 0}
  Packed: {watch: All, above: 500}
outputs:
  csv: counts.csv
  history: {path: history.db, interval_s: 1}
  webhook: {url: "${WEBHOOK_URL}"}
