# A station platform with two cameras. docs/site-file.md describes every key.
#   python -m runtime.stream --config site.yaml --check
#   CAMERA_PASSWORD=... python -m runtime.stream --config site.yaml
version: 1
device: north-station  # identifies this device in every record; the default is its host name
time_zone: Europe/Paris  # for messages, active hours, resets and footfall; the default is the machine's

cameras:
  east:
    source: rtsp://viewer:${CAMERA_PASSWORD}@192.0.2.11/stream1
    max_fps: 5
    flow: true  # speed, waiting time and crowd safety in each zone; see docs/flow.md
    # Four points in the image and their floor coordinates. The area of each zone is computed from them.
    ground:
      picture: [[0.1, 0.95], [0.9, 0.95], [0.65, 0.3], [0.35, 0.3]]
      metres: [[0, 0], [6, 0], [6, 25], [0, 25]]
      camera_height_m: 6
    zones:
      # Vertices are [x, y] as fractions of the image size, from the top left. You can also draw them on the live page.
      edge:
        polygon: [[0.1, 0.95], [0.35, 0.95], [0.44, 0.3], [0.35, 0.3]]
      waiting:
        polygon: [[0.35, 0.95], [0.9, 0.95], [0.65, 0.3], [0.44, 0.3]]
    lines:
      stairs:  # at head height; drawn from top to bottom, `in` is from left to right
        points: [[0.3, 0.4], [0.2, 0.9]]
    ignore:
      poster:
        polygon: [[0.75, 0.05], [0.98, 0.05], [0.98, 0.35], [0.75, 0.35]]
  west:
    source: rtsp://viewer:${CAMERA_PASSWORD}@192.0.2.12/stream1
    max_fps: 2
    area_m2: 120
    # model: west.onnx  # a camera can use a different model

groups:
  platform: [east/edge, east/waiting, west]

occupancy:
  came by the stairs:
    lines: [east/stairs]
    reset_at: "03:30"

alarms:
  platform full:
    watch: platform
    above: 400
    clear_below: 340
    hold_s: 10
  crush at the edge:
    watch: east/edge
    measure: peak_per_m2  # the highest local density, which a zone's mean would hide
    above: 4
  filling fast:
    watch: platform
    measure: rise  # people per minute
    above: 120
    active: Mon-Fri 06:00-10:00, 16:00-20:00; Sat 22:00-02:00
  platform not seen:
    watch: platform
    measure: down  # at least one of its cameras has no complete count
    hold_s: 60

outputs:
  history:
    path: history.db
    keep_days: 30
  web:
    port: 8080
  # csv: counts-{date}.csv
  # mqtt:
  #   host: broker.example.org
  #   tls: true
  #   username: north-station
  #   password: ${MQTT_PASSWORD}
  #   home_assistant: true
  # webhook:
  #   url: ${WEBHOOK_URL}
  # metrics:
  #   host: 0.0.0.0
  #   token: ${METRICS_TOKEN}
