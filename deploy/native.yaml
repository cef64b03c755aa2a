# A native sidecar, for Kubernetes 1.29 and later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: native
spec:
  selector:
    matchLabels: {app: native}
  template:
    metadata:
      labels: {app: native}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: readylatch
    spec:
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Keep it last, so that a restarting app waits for it.
        - name: readylatch
          image: readylatch:0.4.0
          restartPolicy: Always
          args:
            - serve
            # An empty host is the pod's IP. With no --live, liveness only connects to this port.
            - --ready=http://:8080/healthz
            - --supervise  # Replaces our process if it dies or freezes.
            - --install-to=/readylatch
            - --no-loopback-control  # A pause then needs the socket in the volume.
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # As a variable, this is also there for `readylatch status`.
            - {name: READYLATCH_STATE_DIR, value: /readylatch}
          # Holds the app back until the sidecar listens.
          lifecycle:
            postStart:
              exec: {command: [/usr/local/bin/readylatch, wait]}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: readylatch, mountPath: /readylatch}
      containers:
        - name: app
          image: busybox:1.35
          # Needs 20 s to boot, where its liveness probe allows 6.
          command:
            - sh
            - -c
            - sleep 20; echo ok >/tmp/healthz; exec httpd -f -p 8080 -h /tmp
          # Clears the latch whenever this container starts.
          lifecycle:
            postStart:
              exec: {command: [/readylatch/readylatch, poststart, --state-dir, /readylatch]}
          volumeMounts:
            - {name: readylatch, mountPath: /readylatch}
          readinessProbe:
            httpGet: {path: /readyz, port: 7311}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: 7311}
            periodSeconds: 2
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: readylatch, emptyDir: {}}
