# Gives the learner every GPU of this machine. Needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build
services:
  learner:
    image: levelfleet-learner-cuda
    build:
      args: {TORCH_INDEX: ""}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
