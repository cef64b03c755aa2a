# `helm test` creates this pod, which asks for the sidecar and says whether it has got it.
apiVersion: v1
kind: Pod
metadata:
  name: readylatch-test
  {{- include "readylatch.metadata" (list . "test") | nindent 2 }}
    readylatch/self-test: "true"
    readylatch/inject: "true"
  annotations:
    helm.sh/hook: test
    # With --logs, Helm before 4.1 reads the log only after it has applied this policy. So the pod stays until the next test.
    helm.sh/hook-delete-policy: before-hook-creation
    {{- include "readylatch.hookAnnotations" . | nindent 4 }}
    readylatch/containers: test
    readylatch/probes: live
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  serviceAccountName: readylatch
  automountServiceAccountToken: false
  {{- include "readylatch.podSpec" . | nindent 2 }}
  containers:
    - name: test
      {{- include "readylatch.container" . | nindent 6 }}
      args: [self-test, --advice, {{ include "readylatch.usualCauses" . | toJson }}]
      env:
        - name: READYLATCH_SKIPPED
          valueFrom:
            fieldRef: {fieldPath: "metadata.annotations['readylatch/skipped']"}
      # Only a pod with a probe is injected. The test ends long before this one begins.
      livenessProbe:
        tcpSocket: {port: 1}
        initialDelaySeconds: 600
      resources: {{ toJson .Values.resources }}
