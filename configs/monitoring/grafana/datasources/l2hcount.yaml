# The Prometheus server that runs ../../prometheus.yaml. The dashboards refer to it by its uid.
apiVersion: 1
datasources:
  - name: l2hcount
    uid: l2hcount-prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 5s  # the scrape interval
