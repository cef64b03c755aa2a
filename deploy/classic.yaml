# A classic sidecar, for clusters that have no native ones. It does not suit Jobs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: classic
spec:
  selector:
    matchLabels: {app: classic}
  template:
    metadata:
      labels: {app: classic}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: readylatch
        kubectl.kubernetes.io/default-container: app
    spec:
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        # Keep it first: the kubelet starts containers in order.
        - name: readylatch
          image: readylatch:0.4.0
          args:
            - serve
            - --ready=http://:8080/healthz
            - --supervise
            - --install-to=/readylatch
            - --no-loopback-control
            # It is signalled together with the app, whose readiness is still being probed.
            - --outlast-app=4s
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
