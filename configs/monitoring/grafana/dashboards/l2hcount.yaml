# Loads the dashboards in this directory, once it is copied into Grafana's provisioning directory.
apiVersion: 1
providers:
  - name: l2hcount
    folder: l2hcount
    options:
      path: /etc/grafana/provisioning/dashboards
