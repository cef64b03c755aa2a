# The image of the webhook, the controller and the sidecar. None is published, so this has to be set.
image: ""
# Secrets for pulling the webhook and the controller, in their own namespace.
imagePullSecrets: []
# Secrets for pulling the sidecar. They are added to each injected pod, and have to be in its namespace.
sidecarPullSecrets: []

# The settings of `readylatch inject`, which the annotations of a namespace or a pod override. An
# empty one keeps inject's own default. If any is set, Helm 3.18 and later first run a pod that checks them.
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
  controller: ""  # the cluster IP of the controller's Service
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

# Whether a pod or a namespace may choose the sidecar's image, with the annotation readylatch/image.
allowImageAnnotation: false
# Pods in these are never touched, nor are those in kube-system or in the webhook's own namespace.
excludeNamespaces: []
# Lets the webhook watch Namespaces, LimitRanges, ResourceQuotas, autoscalers, Services and Ingresses. It
# then applies a namespace's settings, fits the sidecar to them, and leaves it out where it would do harm.
readNamespaceRules: true

# The controller records every restart in a ProbeReport, answers the hold on peers, and notices a
# workload that can't start because of the sidecar.
controller:
  enabled: true
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}
# Whether it then tries that workload without the sidecar, and deletes its stuck pods if none of your
# containers is running in them. If not, it only reports.
backOut: true

tls:
  # With self-managed, the webhook keeps a CA of its own. With cert-manager, that issues the
  # certificate. With secret, you do.
  mode: self-managed
  # For self-managed.
  caLifetime: 365d
  # For secret: one of the type kubernetes.io/tls, for the name readylatch.NAMESPACE.svc, and its CA in PEM.
  secretName: ""
  caBundle: ""

# The webhook's replicas, ports and resources.
replicas: 2
# A private GKE cluster lets the API server reach 10250 and few others. On EKS Fargate, use 10260.
port: 10250
healthPort: 8080
# For a cluster whose API server can't reach pods. The kubelet has port 10250 there, so choose others.
hostNetwork: false
resources:
  requests: {cpu: 20m, memory: 32Mi}
  limits: {memory: 128Mi}

# For the webhook and the controller.
logLevel: info
priorityClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
podAnnotations: {}
# For the MutatingWebhookConfiguration.
configurationAnnotations: {}
