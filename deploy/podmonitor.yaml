# For the Prometheus Operator. Add whatever label your Prometheus selects PodMonitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: readylatch
spec:
  # Every pod, of which only those with a port of this name are scraped.
  namespaceSelector: {any: true}
  selector: {}
  # The dashboard tells a workload by its pods' names, and those of an indexed Job are not enough.
  podTargetLabels: [job-name]
  podMetricsEndpoints:
    - port: readylatch
      interval: 30s
      # Our `container` label names the app's container, and would be replaced by the sidecar's name.
      honorLabels: true
      relabelings:
        - {targetLabel: job, replacement: readylatch}
        # The sidecar starts after the other init containers, and is not down before that.
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_phase], regex: Pending}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: readylatch-webhook
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      app.kubernetes.io/name: readylatch
      app.kubernetes.io/component: webhook
  podMetricsEndpoints:
    - port: health
      interval: 30s
      relabelings:
        - {targetLabel: job, replacement: readylatch-webhook}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: readylatch-controller
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      app.kubernetes.io/name: readylatch
      app.kubernetes.io/component: controller
  podMetricsEndpoints:
    - port: health
      interval: 30s
      # Our `namespace` label names a workload's, and would be replaced by the controller's own.
      honorLabels: true
      relabelings:
        - {targetLabel: job, replacement: readylatch-controller}
