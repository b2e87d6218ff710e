# docker compose up                         serves models/demo
# MODEL=ads docker compose up               serves models/ads
# docker compose --profile monitoring up    adds Prometheus and Grafana
# RUN_AS=$(id -u):$(id -g) docker compose run --rm trainer train data/log.csv --label click --out models/ads
name: dcn

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  dcn:
    <<: *confined
    build: {context: ., target: serve}
    command: [serve, "/models/${MODEL:-demo}"]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    volumes: ["./models:/models:ro"]
    environment: [DCN_API_KEY, DCN_WORKERS]
    read_only: true
    restart: unless-stopped
    stop_grace_period: 30s

  trainer:
    <<: *confined
    profiles: [train]
    build: {context: ., target: train}
    user: "${RUN_AS:-1000:1000}"
    network_mode: none
    volumes: ["./models:/work/models", "./data:/work/data:ro"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]
    configs: [{source: api_key, target: /run/dcn/api-key}]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/dcn.json

configs:
  api_key:
    content: "${DCN_API_KEY:-none}"
