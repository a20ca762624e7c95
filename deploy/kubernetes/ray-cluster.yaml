# Ray's head, a learner node and actor nodes, for the KubeRay operator.
# Every pod runs Levelfleet's own command, which starts Ray offline and behind the token.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: levelfleet
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {port: "6380"}
    template:
      spec:
        nodeSelector: &x86 {kubernetes.io/arch: amd64, kubernetes.io/os: linux}
        automountServiceAccountToken: false
        securityContext: &identity
          {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
        volumes: &volumes
          - {name: token, secret: {secretName: levelfleet, defaultMode: 0440}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
          - {name: logs, emptyDir: {}}
        containers:
          - name: head
            image: levelfleet:0.1.0
            command: [levelfleet, service, head, --dashboard, "0.0.0.0:8265"]
            securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            ports:
              - {name: gcs-server, containerPort: 6380}
              - {name: dashboard, containerPort: 8265}
            # KubeRay also reads these two, for the container that waits for the head.
            env: &environment
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN_PATH, value: /secrets/token}
              - {name: LEVELFLEET_NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            envFrom: &addresses [{configMapRef: {name: levelfleet}}]
            volumeMounts: &mounts
              - {name: token, mountPath: /secrets, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
              - {name: logs, mountPath: /logs}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 4Gi}
            # KubeRay's default probes ask for a port that Levelfleet does not fix.
            readinessProbe: &ready {exec: {command: [rm, /tmp/healthy]}, timeoutSeconds: 10}
            livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 120, timeoutSeconds: 10}
  workerGroupSpecs:
    - groupName: learner
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          nodeSelector: *x86
          automountServiceAccountToken: false
          securityContext: *identity
          volumes: *volumes
          containers:
            - name: learner
              # For a GPU, use the CUDA image, and add nvidia.com/gpu to the limits.
              image: levelfleet:0.1.0
              command: [levelfleet, join, --role, learner, --wait]
              securityContext: *unprivileged
              env: *environment
              envFrom: *addresses
              volumeMounts: *mounts
              resources:
                limits: {cpu: "4", memory: 8Gi}
              readinessProbe: *ready
              # `join` restarts its own Ray node, and must outlast the coordinator's absence.
              livenessProbe: &always {exec: {command: ["true"]}, periodSeconds: 600}
    - groupName: actor
      replicas: 2
      minReplicas: 0
      maxReplicas: 100
      rayStartParams: {}
      template:
        spec:
          nodeSelector: *x86
          automountServiceAccountToken: false
          securityContext: *identity
          volumes: *volumes
          containers:
            - name: actor
              image: levelfleet:0.1.0
              command: [levelfleet, join, --role, actor, --wait]
              securityContext: *unprivileged
              env: *environment
              envFrom: *addresses
              volumeMounts: *mounts
              resources:
                limits: {cpu: "4", memory: 8Gi}
              readinessProbe: *ready
              livenessProbe: *always
