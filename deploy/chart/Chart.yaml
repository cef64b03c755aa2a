apiVersion: v2
name: readylatch
description: An admission webhook that adds the readylatch sidecar to pods that have opted in
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
