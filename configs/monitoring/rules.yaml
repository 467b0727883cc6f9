groups:
  - name: l2hcount
    interval: 5s
    rules:
      # Groups of the same name, summed over all devices.
      - record: place:l2hcount_people:sum
        expr: sum by (place) (l2hcount_people_smoothed{kind="group"})
      # 1 only while every device responds and every camera in the sum is counting.
      - record: place:l2hcount_complete:min
        expr: min by (place) (l2hcount_place_up{kind="group"}) * scalar(min(up{job="l2hcount"}))
      # 1 while the sum may be too low, or too high.
      - record: place:l2hcount_may_be_low:max
        expr: clamp_max(max by (place) (l2hcount_may_be_low{kind="group"}) + 1 - scalar(min(up{job="l2hcount"})), 1)
      - record: place:l2hcount_may_be_high:max
        expr: max by (place) (l2hcount_may_be_high{kind="group"})
      # Each alarm's state. The last one is retained for as long as its device does not respond.
      - record: alarm:l2hcount_alarm_raised:last
        expr: l2hcount_alarm_raised or (alarm:l2hcount_alarm_raised:last and on (job, instance) up == 0)
      # Each instance's device name, which is retained in the same way. It is the address until the first response.
      - record: instance:l2hcount_device:last
        expr: >-
          group by (job, instance, device) (l2hcount_frames_total)
          or on (job, instance) (instance:l2hcount_device:last and on (job, instance) up == 0)
          or on (job, instance) label_replace(group by (job, instance) (up{job="l2hcount"}), "device", "$1", "instance", "(.*)")
      # 0 if the device is unreachable, 1 if a camera, line, output or its site file is failing, and otherwise 2.
      - record: instance:l2hcount_health:min
        expr: >-
          1 + min by (job, instance, device) (
            l2hcount_camera_status{status="ok"} or l2hcount_place_up{kind="line"} or l2hcount_output_up or l2hcount_site_file_in_use
          )
          or on (job, instance) 0 * instance:l2hcount_device:last

      - alert: CrowdAlarm
        expr: alarm:l2hcount_alarm_raised:last == 1
      # last_over_time bridges missed scrapes until BoardDown fires.
      - alert: AlarmCannotBeJudged
        expr: last_over_time(l2hcount_alarm_judged[90s]) == 0
        for: 5m
      - alert: SiteFileRefused
        expr: last_over_time(l2hcount_site_file_in_use[90s]) == 0
        for: 1m
      - alert: CameraDown
        expr: last_over_time(l2hcount_camera_status{status="ok"}[90s]) == 0
        for: 1m
      - alert: LineNotCounting
        expr: last_over_time(l2hcount_place_up{kind="line"}[90s]) == 0
        for: 1m
      - alert: OutputFailing
        expr: last_over_time(l2hcount_output_up[90s]) == 0
        for: 5m
      - alert: BoardDown
        expr: up{job="l2hcount"} == 0
        for: 1m
