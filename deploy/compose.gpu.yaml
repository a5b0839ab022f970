# Goes on top of compose.yaml. It needs the NVIDIA Container Toolkit.
services:
  kvblend:
    build: {target: cuda}
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
