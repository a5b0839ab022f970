# Two GPU replicas under the KubeRay operator, 1.6 or later. See docs/cluster.md, which makes the image and the secret.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: kvblend
spec:
  serveConfigV2: |
    logging_config: {log_level: WARNING, enable_access_log: false}  # paths hold documents' ids
    applications:
      - name: kvblend
        import_path: service.cluster.kuberay:application
        args:
          options: [--model, HuggingFaceTB/SmolLM2-360M-Instruct, --max-store-size, 200GB]
        deployments:
          - name: replicas
            num_replicas: 2
            ray_actor_options: {num_cpus: 8, num_gpus: 1}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Ray does not start without one, and the operator makes it
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          enableServiceLinks: false
          securityContext: &user {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: ray
              image: &image registry.example.com/kvblend:cuda
              envFrom: &secrets [{secretRef: {name: kvblend}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            securityContext: *user
            terminationGracePeriodSeconds: 60
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: store, mountPath: /store}
                  - {name: cache, mountPath: /cache}
            volumes:  # both are caches, and belong on the node's SSD
              - {name: store, emptyDir: {sizeLimit: 220G}}
              - {name: cache, emptyDir: {}}
