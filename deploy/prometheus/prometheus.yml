# For the compose profile `monitoring`. Elsewhere, give each model a job whose name starts with dcn.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dcn
    authorization: # DCN_API_KEY, which a service without a key ignores
      credentials_file: /run/dcn/api-key
    static_configs:
      - targets: ["dcn:8000"]
