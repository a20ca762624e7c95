# Opens the cluster to other machines, which reach this one at LEVELFLEET_HOST.
# Name it in COMPOSE_FILE, as .env.example shows.
# Ray's nodes call each other on ports of their own choosing, so all share the host's network.
x-open: &open
  network_mode: host
  environment:
    LEVELFLEET_NODE_ADDRESS: ${LEVELFLEET_HOST:?set it to the address by which other machines reach this one}
    LEVELFLEET_ADDRESS: ${LEVELFLEET_HOST}:7460
    LEVELFLEET_RAY_ADDRESS: ${LEVELFLEET_HOST}:6380
    LEVELFLEET_REDIS_ADDRESS: ${LEVELFLEET_HOST}:6381

services:
  redis: *open
  learner: *open
  actor: *open
  client: *open
  ray-head:
    <<: *open
    command: [levelfleet, service, head, --dashboard, "127.0.0.1:8265"]
    ports: !reset []
  coordinator:
    <<: *open
    command: [levelfleet, service, coordinator, --home, /data, --page, "127.0.0.1:7461"]
    ports: !reset []
