# Gives the learner's container every GPU of this machine. Needs the NVIDIA Container Toolkit.
# Name it in COMPOSE_FILE, as .env.example shows.
services:
  learner:
    image: ${LEVELFLEET_IMAGE:-levelfleet:0.1.0}-cuda${LEVELFLEET_CUDA:-12.6}
    # It hosts actors too, so that a job acts on its GPU and its frames stay in this container.
    command: [levelfleet, join, --wait]
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: {CUDA: "${LEVELFLEET_CUDA:-12.6}"}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
