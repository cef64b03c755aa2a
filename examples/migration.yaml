# A boot that lives for as long as its log keeps changing, and is restarted if it stands still for 10 s.
#
#   readylatch inject examples/migration.yaml | kubectl apply -f -
apiVersion: v1
kind: Pod
metadata:
  name: migrate
  annotations:
    readylatch/progress: file:///readylatch/migration.log
    readylatch/stall-timeout: 10s
spec:
  terminationGracePeriodSeconds: 2
  containers:
    - name: app
      image: busybox:1.35
      command:
        - sh
        - -c
        - |
          for step in 1 2 3 4 5 6 7 8 9 10; do
            echo "step $step of 10" >>/readylatch/migration.log
            sleep 2
          done
          exec httpd -f -p 8080 -h /tmp
      readinessProbe:
        tcpSocket: {port: 8080}
        periodSeconds: 2
      livenessProbe:
        tcpSocket: {port: 8080}
        periodSeconds: 2
