# Every key of format 1, in the spellings that it read.
version: 1
device: 7
model: model.onnx
precision: FP32
max_side: 1_024
smoothing_s: 0.50
state_dir: state
cameras:
  east: &usual
    source: rtsp://viewer:${CAMERA_PASSWORD}@127.0.0.1:8554/east
    max_fps: .5
    rotate: 180
    size: 640x480
    decoder: FFmpeg
    stale_after_s: 1:30
    frozen_after_s: 8.
    ground:
      picture: [[0.1, 0.95], [0.9, 0.95], [0.65, 0.30], [0.35, 0.30]]
      metres: [[0, 0], [6, 0], [6, 25], [0, 25]]
    zones:
      Entrée: {polygon:[[0.1,0.95],[0.35,0.95],[0.44,0.3],[0.35,0.3]]}
      2:
        polygon:
        - [0.35, 0.95]
        - [0.9, 0.95]
        - [0.65, 0.3]
        area_m2: 1.5e+1
    ignore:
      poster: {polygon: [[0.75, 0.05], [0.98, 0.05], [0.98, 0.35]]}
  west:
    <<: *usual
    source: 0
    size: [320, 240]
    ground: ~
    zones:
  1.5:
    source: demo
    loop: Yes
    area_m2: 120
groups:
  platform: [east/Entrée, east/2, 1.5]
alarms:
  full: {watch: platform, above: 400, clear_below: 340, hold_s: 10}
  "crush: east": {watch: east/2, measure: Density, above: 3}
  filling fast: {watch: 1.5, measure: rise, above: 120, window_s: 60}
outputs:
  jsonl: counts-{date}.jsonl
  csv: counts.csv
  history: {path: history.db, keep_days: 30, interval_s: 10}
  mqtt:
    host: 127.0.0.1
    port: 8883
    username: board
    password: "0123"
    tls: on
    ca_file: ca.pem
    cert_file: board.pem
    key_file: board.key
    topic: crowds/
    interval_s: 2
    home_assistant: TRUE
    discovery_topic: home
  webhook:
    url: ${WEBHOOK_URL}
    headers: {Authorization: "Bearer ${WEBHOOK_KEY}"}
  web: {host: 0.0.0.0, port: 8081, token: "${WEB_TOKEN}", pictures: no}
  metrics:
