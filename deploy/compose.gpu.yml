# Gives the learner's container every GPU of this machine. Needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
services:
  learner:
    image: levelfleet-learner-cuda
    # It hosts actors too, so that a job acts on its GPU and its frames stay in this container.
    command: [levelfleet, join, --wait]
    build:
      args: {TORCH_INDEX: ""}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
