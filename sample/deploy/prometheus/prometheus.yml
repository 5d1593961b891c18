global:
  scrape_interval: 1s # For the demo. 15s is usual.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: orders
    static_configs:
      - targets: ['app-1:3000', 'app-2:3000']
