apiVersion: 1
providers:
  - name: dcn
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
