# Goes on top of compose.yaml or compose.cluster.yaml. User 10001 must be able to read kvblend.yaml.
services:
  kvblend:
    environment:
      KVBLEND_CONFIG: /run/secrets/config
    secrets: [config]

secrets:
  config: {file: kvblend.yaml}
