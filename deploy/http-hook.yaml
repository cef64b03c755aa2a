# An httpGet postStart hook, which puts nothing into the app's container. Unlike the exec hook, it
# fails, and the kubelet kills the app, if the sidecar is down at that moment.
#
# Replace the token in both places. A hook's header can't come from a Secret, so whoever can read
# this manifest can reset the latch; the token opens nothing else.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: http-hook
spec:
  selector:
    matchLabels: {app: http-hook}
  template:
    metadata:
      labels: {app: http-hook}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: readylatch
    spec:
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: readylatch
          image: readylatch:0.4.0
          restartPolicy: Always
          args:
            - serve
            - --ready=http://:8080/healthz
            - --supervise
            - --no-loopback-control
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # As a variable, this is also there for `readylatch status`.
            - {name: READYLATCH_STATE_DIR, value: /readylatch}
            - {name: READYLATCH_HOOK_TOKEN, value: replace-this-token}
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
          lifecycle:
            postStart:
              httpGet:
                path: /poststart
                port: 7311
                httpHeaders:
                  - {name: Authorization, value: Bearer replace-this-token}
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
