# Helm 4 takes a post-renderer as a plugin:
#   helm plugin install deploy/helm
#   helm install shop ./chart --post-renderer readylatch --post-renderer-args --enforce-after=45m
# Helm 3 takes the program itself:
#   helm install shop ./chart --post-renderer readylatch --post-renderer-args inject
apiVersion: v1
type: postrenderer/v1
name: readylatch
version: 0.4.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: readylatch
      args: [inject]
