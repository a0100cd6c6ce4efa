apiVersion: 1
providers:
  - name: millscan
    folder: millscan
    type: file
    options:
      path: /etc/grafana/dashboards
