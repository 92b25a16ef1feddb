# Needs the image, a claim `cells` that every replica can read, and two secrets: see docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cellfeed
data:
  cellfeed.toml: |
    version = 2

    [server]
    memory = "12GiB"
    cache_size = "450GiB"
    token_file = "/etc/cellfeed/tokens/tokens"
    tls_cert = "/etc/cellfeed/tls/tls.crt"
    tls_key = "/etc/cellfeed/tls/tls.key"

    [datasets.cells]
    paths = ["/data"]
---
# Headless: its name resolves to every ready replica, and trainers use them all.
apiVersion: v1
kind: Service
metadata:
  name: cellfeed
spec:
  clusterIP: None
  selector: {app: cellfeed}
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9464}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cellfeed
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: cellfeed}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cellfeed
spec:
  serviceName: cellfeed
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: cellfeed}
  template:
    metadata:
      labels: {app: cellfeed}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cellfeed}
      containers:
        - name: cellfeed
          image: cellfeed:0.1.0
          args: [--config=/etc/cellfeed/config/cellfeed.toml, --threads=5]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The kubelet's gRPC probes cannot speak TLS, so they use the plain port that serves only health.
          startupProbe: {grpc: {port: 50052}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 20, timeoutSeconds: 10}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {cpu: "4", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /etc/cellfeed/config, readOnly: true}
            - {name: tokens, mountPath: /etc/cellfeed/tokens, readOnly: true}
            - {name: tls, mountPath: /etc/cellfeed/tls, readOnly: true}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: cells, readOnly: true}}
        - {name: scratch, emptyDir: {}}  # For transposed CSC matrices: on the node's disk, so not counted as memory.
        - {name: config, configMap: {name: cellfeed}}
        - {name: tokens, secret: {secretName: cellfeed-tokens, defaultMode: 0440}}
        - {name: tls, secret: {secretName: cellfeed-tls, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
