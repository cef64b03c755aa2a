# kustomize build --enable-alpha-plugins --enable-exec deploy/kustomize
resources:
  - slow-app.yaml
transformers:
  - readylatch.yaml
