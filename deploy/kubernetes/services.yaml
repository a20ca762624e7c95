# The coordinator with its home folder, and Redis.
apiVersion: v1
kind: ConfigMap
metadata: {name: levelfleet}
data:
  LEVELFLEET_TOKEN_FILE: /secrets/token
  LEVELFLEET_ADDRESS: levelfleet-coordinator:7460
  LEVELFLEET_RAY_ADDRESS: levelfleet-head-svc:6380
  LEVELFLEET_REDIS_ADDRESS: levelfleet-redis:6379
  LEVELFLEET_RAY_LOGS: /logs
  # A part makes this file again whenever it has passed its own check, and its probe removes it.
  LEVELFLEET_HEALTH_FILE: /tmp/healthy
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: levelfleet-home}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: levelfleet-coordinator}
spec:
  replicas: 1
  strategy: {type: Recreate} # a home has one owner
  selector: {matchLabels: {app: levelfleet-coordinator}}
  template:
    metadata: {labels: {app: levelfleet-coordinator}}
    spec:
      nodeSelector: {kubernetes.io/arch: amd64, kubernetes.io/os: linux} # as Procgen's builds are
      # Every job saves a checkpoint first, which may take twice LEVELFLEET_STOP_TIMEOUT.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would walk the whole home
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: token, secret: {secretName: levelfleet, defaultMode: 0440}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
        - {name: logs, emptyDir: {}}
        - {name: home, persistentVolumeClaim: {claimName: levelfleet-home}}
      containers:
        - name: coordinator
          image: levelfleet:0.1.0
          command: [levelfleet, service, coordinator, --home, /data, --page, "0.0.0.0:7461"]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          envFrom: [{configMapRef: {name: levelfleet}}]
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: logs, mountPath: /logs}
            - {name: home, mountPath: /data}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe: {exec: {command: [rm, /tmp/healthy]}, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: levelfleet-coordinator}
spec:
  selector: {app: levelfleet-coordinator}
  ports: [{name: api, port: 7460}, {name: page, port: 7461}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: levelfleet-redis}
spec:
  replicas: 1
  selector: {matchLabels: {app: levelfleet-redis}}
  template:
    metadata: {labels: {app: levelfleet-redis}}
    spec:
      nodeSelector: {kubernetes.io/arch: amd64, kubernetes.io/os: linux}
      automountServiceAccountToken: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: token, secret: {secretName: levelfleet, defaultMode: 0440}}
      containers:
        - name: redis
          image: levelfleet:0.1.0
          command: [levelfleet, service, redis]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          envFrom: [{configMapRef: {name: levelfleet}}]
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          readinessProbe: {exec: {command: [rm, /tmp/healthy]}, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: levelfleet-redis}
spec:
  selector: {app: levelfleet-redis}
  ports: [{port: 6379}]
