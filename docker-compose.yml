# docker compose up --detach --wait          a cluster on this machine
# docker compose run --rm client COMMAND     a command of levelfleet, such as token or submit
# Settings go in .env, as .env.example shows. docs/deployment.md has the rest.
name: levelfleet

x-environment: &environment
  LEVELFLEET_TOKEN_FILE: /secrets/token
  LEVELFLEET_ADDRESS: coordinator:7460
  LEVELFLEET_RAY_ADDRESS: ray-head:6380
  LEVELFLEET_REDIS_ADDRESS: redis:6379
  LEVELFLEET_RAY_LOGS: /logs
  LEVELFLEET_HEALTH_FILE: /dev/shm/healthy
  # These pass through from .env or your shell.
  LEVELFLEET_REDIS_URL:
  LEVELFLEET_FIREWALLED:
  LEVELFLEET_HEARTBEAT:
  LEVELFLEET_WORKER_TIMEOUT:
  LEVELFLEET_HEAD_TIMEOUT:
  LEVELFLEET_OWNER_TIMEOUT:
  LEVELFLEET_START_TIMEOUT:
  LEVELFLEET_STOP_TIMEOUT:
  LEVELFLEET_STALL_NOTICE:
  LEVELFLEET_HANG_TIMEOUT:
  LEVELFLEET_RECONNECT_TIMEOUT:
  LEVELFLEET_RETRY_DELAY:
  LEVELFLEET_FIRST_SLICE:
  LEVELFLEET_MAX_FAILURES:

# A part makes this file again whenever it has passed its own check.
x-check: &check
  test: [CMD, rm, /dev/shm/healthy]
  interval: 20s
  timeout: 10s
  retries: 4
  start_period: 600s

x-service: &service
  image: ${LEVELFLEET_IMAGE:-levelfleet:0.1.0}
  pull_policy: never
  platform: linux/amd64
  user: "10001:10001"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  shm_size: 512m
  environment: *environment
  volumes: ["secrets:/secrets:ro", "logs:/logs"]
  depends_on:
    secrets: {condition: service_completed_successfully}
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

x-monitor: &monitor
  profiles: [monitoring]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    panels: {condition: service_completed_successfully}
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

services:
  secrets:
    <<: *service
    # It starts first, so it builds the image for all.
    build: {context: ., dockerfile: deploy/Dockerfile}
    command: [levelfleet, service, secrets]
    restart: "no"
    volumes: ["secrets:/secrets"]
    depends_on: {}

  redis:
    <<: *service
    command: [levelfleet, service, redis]
    volumes: ["secrets:/secrets:ro"]
    healthcheck: *check

  ray-head:
    <<: *service
    command: [levelfleet, service, head, --dashboard, "0.0.0.0:8265"]
    # The dashboard can run any code: keep it on loopback.
    ports: ["127.0.0.1:8265:8265"]
    environment:
      <<: *environment
      RAY_PROMETHEUS_HOST: http://prometheus:9090
      RAY_GRAFANA_HOST: http://grafana:3000
      RAY_GRAFANA_IFRAME_HOST: http://127.0.0.1:3000
    healthcheck: *check

  learner:
    <<: *service
    command: [levelfleet, join, --role, learner, --wait]
    healthcheck: *check

  actor:
    <<: *service
    command: [levelfleet, join, --role, actor, --cpus, "${LEVELFLEET_ACTOR_CPUS:-2}", --wait]
    deploy: {replicas: "${LEVELFLEET_ACTORS:-2}"}
    healthcheck: *check

  coordinator:
    <<: *service
    command: [levelfleet, service, coordinator, --home, /data, --page, "0.0.0.0:7461"]
    ports: ["127.0.0.1:7460:7460", "127.0.0.1:7461:7461"]
    environment:
      <<: *environment
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_MODE:
    volumes: ["secrets:/secrets:ro", "logs:/logs", "home:/data"]
    # It stops first, so that every job saves a checkpoint while its workers are still there.
    depends_on:
      redis: {condition: service_healthy}
      ray-head: {condition: service_healthy}
      learner: {condition: service_started}
      actor: {condition: service_started}
    stop_grace_period: 50s
    healthcheck: *check

  client:
    <<: *service
    profiles: [client]
    # It starts as root only to become the owner of the folder that it works in.
    user: "0:0"
    cap_add: [SETUID, SETGID]
    entrypoint: [/usr/local/bin/as-owner, levelfleet]
    command: [--help]
    restart: "no"
    working_dir: /work
    volumes:
      - secrets:/secrets:ro
      - {type: bind, source: "${LEVELFLEET_WORK:-.}", target: /work}
    depends_on: {}

  panels:
    <<: *service
    profiles: [monitoring]
    command: [levelfleet, service, panels, /data]
    restart: "no"
    # A new volume takes the owner that its folder has in the image, so both become our user's.
    volumes: ["panels:/data", "metrics:/metrics"]

  prometheus:
    <<: *monitor
    image: prom/prometheus:v2.53.4
    user: "10001:10001"  # so that it can read the token
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/metrics]
    volumes:
      - secrets:/secrets:ro
      - metrics:/metrics
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro

  grafana:
    <<: *monitor
    image: grafana/grafana:11.6.1
    # Whoever reaches it may look, so that Ray's dashboard can embed it: keep it on loopback.
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_SECURITY_ALLOW_EMBEDDING: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /panels/levelfleet/levelfleet.json
    volumes:
      - panels:/panels/ray:ro
      - ./deploy/monitoring/panels:/panels/levelfleet:ro
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro

volumes:
  secrets:
  home:
  logs:
  panels:
  metrics:
