# A demo site that needs no camera. Copy this file, because the zone editor modifies it, and run
#   python -m runtime.stream --config site-demo.yaml
version: 1
device: Demo site

cameras:
  Campus:
    source: demo
    loop: true  # repeat the clip, to simulate a live camera
    max_fps: 4
    size: 512x384  # lines need 1.5 counts per second, which a slow CPU reaches at this size
    zones:
      West:
        polygon: [[0, 0.2], [0.5, 0.2], [0.5, 1], [0, 1]]
      East:
        polygon: [[0.5, 0.2], [1, 0.2], [1, 1], [0.5, 1]]
    lines:
      Road:  # drawn from top to bottom, so `in` is from left to right
        points: [[0.45, 0.15], [0.45, 0.7]]

groups:
  Both sides: [Campus/West, Campus/East]

alarms:
  Busy:
    watch: Both sides
    above: 5
    hold_s: 2

outputs:
  history:
    path: site-demo.db
  web:
    port: 8080
