apiVersion: v1
kind: ConfigMap
metadata:
  name: readylatch
  annotations:
    config.kubernetes.io/function: |
      exec: {path: readylatch, args: [inject]}
# The flags of inject, without their dashes.
data:
  enforce-after: 45m
