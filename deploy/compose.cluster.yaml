# A cluster's parts on one machine, to try them out. See docs/cluster.md.
name: kvblend-cluster

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${OBJECTS_ACCESS_KEY:?set it to a name of your choice}
  AWS_SECRET_ACCESS_KEY: ${OBJECTS_SECRET_KEY:?set it to a long random key}

x-settings: &settings
  <<: *keys
  AWS_ENDPOINT_URL: http://objects:8333
  AWS_DEFAULT_REGION: us-east-1
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
  KVBLEND_CATALOG: postgresql://kvblend@postgres/kvblend
  KVBLEND_OBJECT_STORE: s3://kvblend
  KVBLEND_API_KEY: ${KVBLEND_API_KEY:?set it to a long random key}
  KVBLEND_REPLICAS: ${REPLICAS:-2}
  KVBLEND_RAY_CPUS: ${REPLICA_CPUS:-2}
  KVBLEND_MODEL:
  KVBLEND_MAX_STORE_SIZE:
  HF_TOKEN:
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random key}

x-node: &node
  build: {context: .., target: cpu, args: {EXTRAS: "[cluster]"}}
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  shm_size: 2gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *settings
  volumes: ["store:/store", "cache:/cache"]

services:
  # Ray's head. Only the HTTP port is published: whoever reaches Ray's own can run code.
  kvblend:
    <<: *node
    command:
      - sh
      - -c
      - ray start --head --num-cpus 0 --include-dashboard false && exec kvblend serve --ray-address auto
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  worker:
    <<: *node
    command: [ray, start, --block, --address, "kvblend:6379", --num-cpus, "${REPLICA_CPUS:-2}"]
    deploy: {replicas: "${REPLICAS:-2}"}
    healthcheck: {disable: true}

  postgres:
    image: pgvector/pgvector:0.8.1-pg15-trixie
    restart: unless-stopped
    environment:
      POSTGRES_USER: kvblend
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random password}
    volumes: ["catalog:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, kvblend], interval: 2s, retries: 60}

  objects:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -dir=/data, -ip=objects, -ip.bind=0.0.0.0, -s3, -volume.max=0, -master.telemetry=false]
    environment: *keys
    volumes: ["objects:/data"]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"], interval: 2s, retries: 60}

  # SeaweedFS acknowledges a write before it is on disk, unless it is told otherwise.
  bucket:
    image: *seaweedfs
    entrypoint:
      - sh
      - -c
      - >-
        printf '%s\n' 's3.bucket.create -name kvblend' 'fs.configure -locationPrefix /buckets/kvblend/ -fsync -apply'
        | weed shell -master objects:9333
    depends_on:
      objects: {condition: service_healthy}

volumes:
  store:
  cache:
  catalog:
  objects:
