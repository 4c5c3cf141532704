# For compose.yaml.
global: {scrape_interval: 5s, evaluation_interval: 5s}
rule_files: [rules.yml]
scrape_configs:
  - job_name: nextapp-worker
    static_configs: [{targets: ["worker-1:9108", "worker-2:9108"]}]
  - job_name: nextapp-trainer
    static_configs: [{targets: ["trainer:9109"]}]
