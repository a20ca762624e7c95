apiVersion: 1
providers:
  - {name: Levelfleet, type: file, options: {path: /panels}}
