# The webhook's image, and the sidecar's. None is published, so this has to be set.
image: ""
# Secrets for pulling the webhook, in its own namespace.
imagePullSecrets: []
# Secrets for pulling the sidecar. They are added to each injected pod, and have to be in its namespace.
sidecarPullSecrets: []

# The settings of `readylatch inject`, which a pod's annotations override. An empty one keeps
# inject's own default.
defaults:
  image: ""  # the webhook's own
  layout: ""  # native, or classic before Kubernetes 1.29
  port: ""
  style: ""
  containers: ""
  probes: ""
  cpu-request: ""
  cpu-limit: ""
  memory-request: ""
  memory-limit: ""
  log-format: ""
  detail: ""
  mesh: ""
  enforce-after: ""
  enforce-if-idle: ""
  startup-deadline: ""
  progress: ""
  progress-pattern: ""
  stall-timeout: ""
  latch-on: ""
  depends-on: ""  # one check, or a list
  hold-when: ""
  max-hold: ""
  observe: ""
  standby: ""
  ready: ""
  live: ""
  startup: ""
  on-kill: ""  # a list of words
  exec-probes: ""

# Whether a pod may choose the sidecar's image, with the annotation readylatch/image.
allowImageAnnotation: false
# Pods in these are never touched, nor are those in kube-system or in the webhook's own namespace.
excludeNamespaces: []
# Lets the webhook read Namespaces, LimitRanges and ResourceQuotas. It then fits the sidecar to them,
# and leaves it out where they would refuse the pod. Turn this off only if your cluster has no
# LimitRange and no ResourceQuota.
readNamespaceRules: true

tls:
  # With self-managed, the webhook keeps a CA of its own. With cert-manager, that issues the
  # certificate. With secret, you do.
  mode: self-managed
  # For self-managed.
  caLifetime: 365d
  # For secret: one of the type kubernetes.io/tls, for the name readylatch.NAMESPACE.svc, and its CA in PEM.
  secretName: ""
  caBundle: ""

replicas: 2
# A private GKE cluster lets the API server reach 10250 and few others.
port: 10250
healthPort: 8080
# For a cluster whose API server can't reach pods. The kubelet has port 10250 there, so choose others.
hostNetwork: false
logLevel: info
resources:
  requests: {cpu: 20m, memory: 32Mi}
  limits: {memory: 128Mi}
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
podAnnotations: {}
# For the MutatingWebhookConfiguration.
configurationAnnotations: {}
