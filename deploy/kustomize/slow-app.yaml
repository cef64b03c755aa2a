# An app that its own liveness probe kills for ever. With the sidecar, it finishes its boot.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slow-app
spec:
  selector:
    matchLabels: {app: slow-app}
  template:
    metadata:
      labels: {app: slow-app}
    spec:
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: busybox:1.35
          # Needs 20 s to boot, where its liveness probe allows 6.
          command:
            - sh
            - -c
            - sleep 20; echo ok >/tmp/healthz; exec httpd -f -p 8080 -h /tmp
          readinessProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 2
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
