# docker compose up                                   a cluster on this machine
# docker compose exec coordinator levelfleet token    the token for its API and dashboard
# docs/deployment.md has the rest.
name: levelfleet

x-environment: &environment
  LEVELFLEET_TOKEN_FILE: /secrets/token
  LEVELFLEET_ADDRESS: coordinator:7460
  LEVELFLEET_RAY_ADDRESS: ray-head:6380
  LEVELFLEET_REDIS_ADDRESS: redis:6379
  # These pass through from your shell, if it sets them.
  LEVELFLEET_REDIS_URL:
  LEVELFLEET_HEARTBEAT:
  LEVELFLEET_WORKER_TIMEOUT:
  LEVELFLEET_HEAD_TIMEOUT:
  LEVELFLEET_START_TIMEOUT:
  LEVELFLEET_STOP_TIMEOUT:
  LEVELFLEET_STALL_NOTICE:
  LEVELFLEET_RECONNECT_TIMEOUT:
  LEVELFLEET_RETRY_DELAY:
  LEVELFLEET_FIRST_SLICE:
  LEVELFLEET_MAX_FAILURES:

x-check: &check
  interval: 15s
  timeout: 10s
  retries: 4
  start_period: 180s

x-service: &service
  build: {context: ., dockerfile: deploy/Dockerfile}
  platform: linux/amd64
  user: "10001:10001"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  shm_size: 512m
  environment: *environment
  volumes: ["secrets:/secrets:ro"]
  depends_on:
    secrets: {condition: service_completed_successfully}
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

services:
  secrets:
    <<: *service
    command: [levelfleet, service, secrets]
    restart: "no"
    volumes: ["secrets:/secrets"]
    depends_on: {}

  redis:
    <<: *service
    command: [levelfleet, service, redis]
    healthcheck: {<<: *check, test: [CMD, levelfleet, service, check, redis]}

  ray-head:
    <<: *service
    command: [levelfleet, service, head, --dashboard, "0.0.0.0:8265"]
    # The dashboard can run any code: keep it on loopback.
    ports: ["127.0.0.1:8265:8265"]
    healthcheck: {<<: *check, test: [CMD, levelfleet, service, check, head]}

  learner:
    <<: *service
    command: [levelfleet, join, --role, learner, --wait]
    healthcheck: {<<: *check, test: [CMD, levelfleet, service, check, learner]}

  actor:
    <<: *service
    command: [levelfleet, join, --role, actor, --cpus, "${LEVELFLEET_ACTOR_CPUS:-2}", --wait]
    deploy: {replicas: 2}
    healthcheck: {<<: *check, test: [CMD, levelfleet, service, check, actor]}

  coordinator:
    <<: *service
    command: [levelfleet, service, coordinator, --home, /data]
    ports: ["127.0.0.1:7460:7460"]
    volumes: ["secrets:/secrets:ro", "home:/data"]
    # It stops first, so that every job saves a checkpoint while its workers are still there.
    depends_on:
      redis: {condition: service_healthy}
      ray-head: {condition: service_healthy}
      learner: {condition: service_started}
      actor: {condition: service_started}
    stop_grace_period: 30s
    healthcheck: {<<: *check, test: [CMD, levelfleet, service, check, coordinator]}

volumes:
  secrets:
  home:
