apiVersion: v2
name: readylatch
description: A webhook that adds the readylatch sidecar to pods that have opted in, and a controller that backs it out
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.25.0-0"
