apiVersion: 1
providers:
  - name: nextapp
    type: file
    options: {path: /dashboards}
