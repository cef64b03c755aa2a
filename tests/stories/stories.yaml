# Scripted troubles, each with its true cause and the right advice. `tests/cluster/run long::stories` plays each
# on a real node, with and without the sidecar, and writes what the API server sent into recorded/.
# `cargo test` replays that through the controller and `advise`.
#
# A story is a Deployment with one container, whose HTTP probes allow it 6 s. These fields change that:
#
#   script     what the container does; see PRELUDE in tests/cluster/long/stories.rs
#   app, pod   merged into the container, and into the pod's spec
#   labels     of the pod
#   neighbour  a second container
#   spec       merged into the workload's spec
#   kind       of the workload
#   inject     more flags for inject
#   then       a command on the node, once the pod in $POD is Ready; kubectl has the right namespace
#   disturbs   a command for the whole node, which these stories then share with no others
#
# The truth is in these. `with_sidecar` overrides any of them for the injected pod, and if it is null there is none.
#
#   cause      of every ending of the app; a story with none has no ending. `first_cause` is for the first,
#              `cause_of_143` for those with that exit code, and `sidecar_cause` for the sidecar's container
#   ends       it is not restarted
#   advice     the one rule that applies
#   latch      `advise --without-sidecar` has to name it
#   says       words that the record or the advice has to have

healthy: {script: say 200}

# The app ends by itself.
crash: {script: say 200; first && nap 12 && exit 1, cause: exited}
clean-exit: {script: say 200; first && nap 12 && exit 0, cause: exited}
crash-at-once: {script: exit 3, cause: exited}
# The kubelet goes on counting a probe's failures from one run to the next, and so kills one of these.
crash-in-boot: {script: nap 2; exit 2, cause: exited, cause_of_143: liveness}
exit-137-at-once: {script: first && exit 137; say 200, cause: exited}
crash-without-liveness: {script: say 200; nap 10; exit 1, app: {livenessProbe: null}, cause: exited}
long-unready-then-exit:
  script: say 200; nap 6; first && say 200 503 && nap 35 && exit 0
  app: {readinessProbe: {periodSeconds: 1}}
  cause: exited
failures-below-threshold:
  script: say 200; nap 6; first && say 500 && nap 10 && exit 3
  app: {livenessProbe: {failureThreshold: 12}}
  cause: exited
panic-in-log:
  script: 'say 200; nap 8; echo starting; echo "panic: dial postgres://app:hunter"2"@db failed"; exit 2'
  app: {terminationMessagePolicy: FallbackToLogsOnError}
  cause: exited
  says: "its last words: panic: dial postgres://"
own-hook-and-crash:
  script: exit 1
  app: {lifecycle: {postStart: {exec: {command: [sleep, "1"]}}}}
  cause: exited
init-container-fails:
  script: say 200
  pod:
    initContainers:
      - {name: migrate, image: "readylatch-test-app:1", command: [sh, -c, exit 5],
         securityContext: {allowPrivilegeEscalation: false}}
  cause: exited
signal-from-outside:
  script: say 200
  then: ctr -n k8s.io tasks kill -s KILL $CONTAINER
  cause: unknown

# A probe kills an app that had been well.
hang: {script: say 200; first && nap 15 && hang, cause: liveness}
hang-then-exit-0: {script: code=0; say 200; first && nap 15 && hang, cause: liveness}
hang-then-exit-1: {script: code=1; say 200; first && nap 15 && hang, cause: liveness}
hang-deaf-to-sigterm: {script: trap '' TERM; say 200; first && nap 15 && hang, cause: liveness}
hang-with-log-as-message:
  script: code=0; echo serving; say 200; nap 12; hang
  app: {terminationMessagePolicy: FallbackToLogsOnError}
  cause: liveness
hang-with-own-message:
  script: trap 'echo goodbye >/dev/termination-log; exit 1' TERM; say 200; nap 12; hang
  cause: liveness
  says: "its last words: goodbye"
child-oom-then-hang:
  script: code=0; say 200; first && { tail /dev/zero; nap 15; hang; }
  app: {resources: {limits: {memory: 48Mi}}}
  cause: liveness
  says: one of its processes was OOMKilled
exec-probe-fails:
  script: touch /tmp/well; say 200; first && nap 15 && rm /tmp/well
  app: {livenessProbe: {httpGet: null, exec: {command: [ls, /tmp/well]}}}
  cause: liveness
  says: No such file
port-closes:
  script: say 200; first && nap 15 && kill -9 $server
  app: {livenessProbe: {httpGet: null, tcpSocket: {port: 8080}}}
  cause: liveness
  says: refused
noisy-neighbour:
  script: touch /tmp/well; say 200; first && nap 25 && rm /tmp/well
  app: {livenessProbe: {httpGet: null, exec: {command: [ls, /tmp/well]}}}
  neighbour:
    command: [sleep, 1d]
    livenessProbe: {exec: {command: [sh, -c, "echo neighbour $RANDOM; exit 1"]}, periodSeconds: 1, failureThreshold: 999}
  cause: liveness
# The kubelet may collect a dead container before it has shown its ending. This makes that call of the runtime.
hang-whose-ending-is-never-shown:
  script: say 200; first && nap 15 && hang
  app: {lifecycle: {postStart: {exec: {command: [sleep, "4"]}}}}
  then: >-
    for _ in $(seq 100); do ctr -n k8s.io tasks ls | grep -q $CONTAINER || break; sleep 0.5; done;
    printf '\0\0\0\0\102\n\100%s' $CONTAINER | curl --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock
    -H content-type:application/grpc --data-binary @- -so /dev/null http://localhost/runtime.v1.RuntimeService/RemoveContainer
  cause: liveness
  says: liveness failed
throttled:
  script: "say 200; first && nap 20 && hang && while :; do :; done"
  app: {resources: {limits: {cpu: 100m}}, livenessProbe: {failureThreshold: 5}}
  cause: liveness
  with_sidecar: {advice: throttled}

# A database goes down, and stays down.
outage: {script: first && say 200 && nap 15; say 500, cause: liveness}
outage-with-503: {script: first && say 200 && nap 15; say 503, cause: liveness}
outage-with-only-liveness: {script: first && say 200 && nap 15; say 500, app: {readinessProbe: null}, cause: liveness}
outage-of-all-replicas:
  script: say 200; first && nap 20 && say 500
  spec: {replicas: 3}
  cause: liveness
  advice: failed_together

# The app needs more time to boot.
slow: &slow
  script: nap 20; say 200
  cause: liveness
  advice: killed_while_starting
  says: readylatch/inject
  with_sidecar: {cause: null, advice: null, latch: true, says: startupProbe}
slow-with-503: {<<: *slow, script: say 503; nap 20; say 200}
slow-with-only-liveness: {<<: *slow, app: {readinessProbe: null}}
slow-with-exec-probe:
  <<: *slow
  script: nap 20; touch /tmp/well; say 200
  app: {livenessProbe: {httpGet: null, exec: {command: [ls, /tmp/well]}}}
slow-with-startup-probe:
  <<: *slow
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2}}
  cause: startup
slow-and-opted-out:
  {<<: *slow, labels: {readylatch/inject: "false"}, says: startupProbe, with_sidecar: null}
slow-on-the-host-network: {<<: *slow, script: nap 999, pod: {hostNetwork: true}, says: startupProbe, with_sidecar: null}
slow-beyond-our-limit:
  {<<: *slow, inject: --enforce-after 3s, with_sidecar: {says: enforce-after}}
slow-after-a-crash:
  {<<: *slow, script: first && say 200 && nap 12 && exit 1; nap 20; say 200, first_cause: exited}
nearly-too-slow:
  script: nap 24; say 200
  app: {livenessProbe: {failureThreshold: 15}}
  advice: slow_boot
  with_sidecar: {advice: null}

# The release, or its probe, is broken.
broken-500: &broken
  script: say 500
  cause: liveness
  advice: never_passed
  says: "500"
  with_sidecar: {cause: null}
broken-401: {<<: *broken, script: say 401, says: "401"}
# With the sidecar, the app's answer is only in its log, which is not recorded. tests/cluster/history.rs has those cases.
broken-with-only-liveness: {<<: *broken, app: {readinessProbe: null}, with_sidecar: &in-the-log {cause: null, advice: null, says: null}}
broken-502: {<<: *broken, script: say 502, says: "502", with_sidecar: *in-the-log}
broken-504: {<<: *broken, script: say 504, says: "504", with_sidecar: *in-the-log}
wrong-liveness-path: {script: say 404 200, cause: liveness, advice: never_passed, says: "404"}
wrong-liveness-port: {script: say 200, app: {livenessProbe: {httpGet: {port: 81}}}, cause: liveness, advice: never_passed}
never-listens:
  script: ":"
  cause: liveness
  advice: killed_while_starting
  says: may be broken
  with_sidecar: {cause: null, advice: null, says: null}
broken-update:
  <<: *broken
  script: say ${ANSWER:-200}
  then: kubectl set env deployment/$NAME -c app ANSWER=500
  says: An earlier revision
broken-update-undone:
  script: say ${ANSWER:-200}
  then: kubectl set env deployment/$NAME -c app ANSWER=500 && sleep 35 && kubectl rollout undo deployment/$NAME
  cause: liveness
  with_sidecar: {cause: null}
broken-and-scaled-to-zero:
  script: say 404 200
  then: sleep 40 && kubectl scale deployment/$NAME --replicas 0
  cause: liveness
  advice: never_passed

# It can't start.
no-such-command: {app: {command: [no-such-command]}, cause: start_failed, says: executable file not found}
hook-fails:
  script: say 200
  app: {lifecycle: {postStart: {exec: {command: [sh, -c, exit 7]}}}}
  cause: hook_failed
http-hook-fails:
  script: say 200
  app: {lifecycle: {postStart: {httpGet: {port: 81}}}}
  cause: hook_failed

# It runs out of memory.
oom: &oom
  script: say 200; first && nap 8 && exec tail /dev/zero
  app: {resources: {limits: {memory: 48Mi}}}
  cause: oom_killed
  advice: out_of_memory
  says: 48Mi
oom-at-the-pods-limit: {<<: *oom, app: {}, pod: {resources: {limits: {memory: 96Mi}}}, says: 96Mi}

# The kubelet stops it.
resize:
  script: code=0; say 200
  app: {resources: {limits: {memory: 48Mi}}, resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]}
  then: kubectl patch pod $POD --subresource resize -p '{"spec":{"containers":[{"name":"app","resources":{"limits":{"memory":"64Mi"}}}]}}'
  cause: stopped
  says: resize
new-image:
  script: code=0; say 200
  app: {livenessProbe: null}
  then: kubectl set image pod/$POD app=readylatch-test-postgres:1
  cause: stopped
new-sandbox: &sandbox
  script: code=1; say 200
  then: ctr -n k8s.io tasks kill -s KILL $(ctr -n k8s.io containers info $CONTAINER | grep -oP 'sandbox-id":\s*"\K\w+')
  cause: stopped
  sidecar_cause: stopped
new-sandbox-after-an-init-container:
  <<: *sandbox
  pod:
    initContainers:
      - {name: migrate, image: "readylatch-test-app:1", command: ["true"],
         securityContext: {allowPrivilegeEscalation: false}}

# It is not restarted.
evicted:
  script: say 200; first && nap 5 && head -c 3000000 /dev/zero >/data/0
  kind: Pod
  pod: {volumes: [{name: data, emptyDir: {sizeLimit: 1Mi}}]}
  cause: evicted
  ends: true
  says: exceeds the limit
job-fails: &job
  script: nap 3; exit 3
  kind: Job
  app: {livenessProbe: null}
  pod: {restartPolicy: Never}
  spec: {backoffLimit: 1}
  cause: exited
  ends: true
job-completes: {<<: *job, script: nap 3; exit 0, cause: null}
job-with-liveness-fails: {<<: *job, script: say 200; nap 10; exit 3, app: {}}
job-hangs: {<<: *job, script: say 200; nap 15; hang, app: {}, spec: {backoffLimit: 0}, cause: liveness}
job-runs-out-of-time: {<<: *job, script: ":", pod: {restartPolicy: Never, activeDeadlineSeconds: 25}, spec: {backoffLimit: 0}, cause: stopped}
job-oom: &job-oom
  <<: *job
  script: nap 3; exec tail /dev/zero
  app: {livenessProbe: null, resources: {limits: {memory: 48Mi}}}
  cause: oom_killed
  advice: out_of_memory
cronjob-oom:
  <<: *job-oom
  kind: CronJob
  spec: {schedule: "* * * * *", failedJobsHistoryLimit: 0, jobTemplate: {spec: {backoffLimit: 0}}}

# The kubelet is restarted.
kubelet-restart: &kubelet
  script: say 200
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2}}
  disturbs: kill -KILL $(cat $NODE_DIR/kubelet.pid)
kubelet-restart-then-hang: {<<: *kubelet, script: code=0; say 200; first && nap 40 && hang, cause: liveness}
kubelet-restart-in-a-crash-loop: {<<: *kubelet, script: say 200; nap 7; exit 1, cause: exited}

# The node is restarted.
reboot: &reboot {script: say 200, disturbs: reboot-node, cause: unknown, sidecar_cause: unknown}
reboot-in-a-crash-loop: {<<: *reboot, script: exit 3, cause: exited}

# Further variants of each kind.
segfault: {script: say 200; first && nap 12 && exit 139, cause: exited}
neighbour-crashes: {script: say 200, neighbour: {command: [sh, -c, "sleep 8; exit 4"]}, cause: exited}
hang-with-prestop:
  script: code=0; say 200; first && nap 15 && hang
  app: {lifecycle: {preStop: {exec: {command: [sleep, "1"]}}}}
  cause: liveness
hang-after-a-startup-probe:
  script: code=2; nap 8; say 200; first && nap 15 && hang
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2, failureThreshold: 30}}
  cause: liveness
hang-with-a-sleep-hook:
  script: code=0; say 200; nap 14; hang
  app: {lifecycle: {postStart: {sleep: {seconds: 1}}}}
  cause: liveness
exec-probe-hangs:
  script: say 200; first && nap 15 && touch /tmp/stuck
  app: {livenessProbe: {httpGet: null, exec: {command: [sh, -c, "[ ! -e /tmp/stuck ] || sleep 9"]}}}
  cause: liveness
own-sidecar-is-killed:
  script: say 200
  pod:
    initContainers:
      - {name: proxy, image: "readylatch-test-app:1", restartPolicy: Always,
         command: [sh, -c, "trap 'exit 0' TERM; touch /tmp/well; sleep 20; rm /tmp/well; sleep 1d & wait"],
         livenessProbe: {exec: {command: [ls, /tmp/well]}, periodSeconds: 2}, securityContext: {allowPrivilegeEscalation: false}}
  cause: liveness
oom-in-the-boot: {<<: *oom, script: nap 3; exec tail /dev/zero, cause_of_143: liveness}
slow-and-silent: {<<: *slow, script: say 200; hang; nap 20; say 200}
slow-with-tcp-probe: {<<: *slow, app: {livenessProbe: {httpGet: null, tcpSocket: {port: 8080}}}}
slow-after-a-delay: {<<: *slow, script: code=0; nap 25; say 200, app: {livenessProbe: {initialDelaySeconds: 6}}}
broken-403-with-startup-probe:
  <<: *broken
  script: say 403
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2}}
  cause: startup
  says: "403"
broken-with-exec-readiness: {<<: *broken, app: {readinessProbe: {httpGet: null, exec: {command: ["true"]}}}, with_sidecar: {}}
unready-with-503: {script: say 200 503}
missing-config: {script: say 200, app: {envFrom: [{configMapRef: {name: missing}}]}}
rolled-out-while-failing:
  script: say 200; first && [ -z "$NEW" ] && nap 5 && say 500
  app: {livenessProbe: {failureThreshold: 30}}
  then: sleep 10 && kubectl set env deployment/$NAME -c app NEW=1
not-executable: {app: {command: [/data]}, cause: start_failed}
evicted-for-its-files:
  script: say 200; first && nap 5 && head -c 90000000 /dev/zero >/tmp/0
  kind: Pod
  app: {resources: {limits: {ephemeral-storage: 2Mi}}}
  cause: evicted
  ends: true
job-is-retried-in-place: {<<: *job, script: nap 3; first && exit 3; exit 0, pod: {restartPolicy: OnFailure}, spec: {backoffLimit: 6}, ends: false}
job-fails-in-its-init-container:
  <<: *job
  pod:
    restartPolicy: Never
    initContainers:
      - {name: fetch, image: "readylatch-test-app:1", command: [sh, -c, exit 6], securityContext: {allowPrivilegeEscalation: false}}
crash-late-in-the-boot: {script: nap 4; exit 1, cause: exited, cause_of_143: liveness}
crash-in-the-boot-with-a-startup-probe:
  script: nap 3; exit 1
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2, failureThreshold: 4}}
  cause: exited
  cause_of_143: startup
unavailable-from-the-start:
  script: say 503
  cause: liveness
  advice: killed_while_starting
  says: may be broken
  with_sidecar: {cause: null, advice: null, says: null}
outage-that-blocks-the-boot: {script: first && say 200 && nap 15 && say 500, cause: liveness}
hang-soon-in-each-run: {script: say 200; nap 5; hang, cause: liveness}
hang-in-each-run-with-only-liveness: {script: code=1; say 200; nap 14; hang, app: {readinessProbe: null}, cause: liveness}
blip-at-a-threshold-of-one:
  script: say 200; first && nap 15 && say 500
  app: {livenessProbe: {failureThreshold: 1, initialDelaySeconds: 5}}
  cause: liveness
slow-in-all-replicas: {<<: *slow, spec: {replicas: 3}}
broken-in-all-replicas: {<<: *broken, spec: {replicas: 3}}
nearly-too-slow-for-its-startup-probe:
  script: nap 24; say 200
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2, failureThreshold: 15}}
  advice: slow_boot
  with_sidecar: {advice: null}
oom-of-a-worker-ends-the-app: {<<: *oom, script: "say 200; first && { nap 8; tail /dev/zero; exit 1; }"}
oom-of-a-neighbour:
  <<: *oom
  script: say 200
  app: {}
  neighbour: {command: [sh, -c, sleep 8; exec tail /dev/zero], resources: {limits: {memory: 48Mi}}}
oom-and-then-a-higher-limit:
  script: say 200; first && [ -z "$NEW" ] && nap 8 && exec tail /dev/zero
  app: {resources: {limits: {memory: 48Mi}}}
  then: >-
    sleep 25 && kubectl patch deployment/$NAME -p '{"spec":{"template":{"spec":{"containers":[
    {"name":"app","env":[{"name":"NEW","value":"1"}],"resources":{"limits":{"memory":"96Mi"}}}]}}}}'
  cause: oom_killed
one-replica-fails-before-and-after-a-rollout:
  script: first && say 200 && nap 15; say 500
  then: sleep 25 && kubectl rollout restart deployment/$NAME
  cause: liveness
slow-only-in-its-first-run: {<<: *slow, script: first && nap 20; say 200}
slow-with-a-crashing-neighbour:
  <<: *slow
  script: code=143; nap 20; say 200
  neighbour: {command: [sh, -c, "sleep 30; exit 1"]}
  cause: exited
  cause_of_143: liveness
  with_sidecar: {advice: null, latch: true, says: null}
slow-update:
  script: nap ${BOOT:-0}; say 200
  then: kubectl set env deployment/$NAME -c app BOOT=20
  cause: liveness
  advice: killed_while_starting
  says: may be broken
  with_sidecar: {cause: null, advice: null, latch: true, says: null}
broken-update-mended:
  script: say ${ANSWER:-200}
  then: kubectl set env deployment/$NAME -c app ANSWER=500 && sleep 35 && kubectl set env deployment/$NAME -c app ANSWER=204
  cause: liveness
  with_sidecar: {cause: null}
wrong-readiness-path: {script: say 200 404, with_sidecar: {advice: never_passed, says: "404"}}
scaled-up-in-an-outage:
  script: say 200; first && nap 15; say 500
  then: sleep 30 && kubectl scale deployment/$NAME --replicas 2
  cause: liveness
crash-in-all-replicas: {script: say 200; first && nap 12 && exit 1, spec: {replicas: 3}, cause: exited}
unhealthy-and-then-a-crash:
  script: say 200; first && nap 15 && say 500 && nap 2 && exit 7
  app: {livenessProbe: {failureThreshold: 8}}
  cause: exited
hook-outlasts-the-app:
  script: first && nap 2 && exit 9; say 200
  app: {lifecycle: {postStart: {exec: {command: [sleep, "4"]}}}}
  cause: exited
deleted-while-it-hangs:
  script: say 200; first && nap 4 && hang
  app: {livenessProbe: {failureThreshold: 60}}
  then: sleep 8 && kubectl delete pod $POD --wait=false
job-is-deleted-midway: {<<: *job, script: say 200, then: kubectl delete pod $POD --wait=false, cause: null}
slow-in-a-statefulset: {<<: *slow, kind: StatefulSet, says: delete pod}
broken-in-a-daemonset: {<<: *broken, kind: DaemonSet}
slow-with-grpc-probes:
  <<: *slow
  script: BOOT=20 test-app & wait
  app: {livenessProbe: &grpc {httpGet: null, grpc: {port: 9090}}, readinessProbe: *grpc}
slow-and-deaf-to-sigterm: {<<: *slow, script: trap '' TERM; nap 25; say 200}
slow-with-log-as-message: {<<: *slow, script: code=1; echo migrating; nap 20; say 200, app: {terminationMessagePolicy: FallbackToLogsOnError}}
broken-429: {<<: *broken, script: say 429, says: "429"}
broken-after-a-short-boot: {<<: *broken, script: nap 3; say 500}
outage-with-502: {script: first && say 200 && nap 15; say 502, cause: liveness}
outage-of-all-replicas-with-504:
  script: say 200; first && nap 20 && say 504
  spec: {replicas: 3}
  cause: liveness
  advice: failed_together
hang-with-a-grace-period-of-its-probe:
  script: trap '' TERM; say 200; first && nap 15 && hang
  app: {livenessProbe: {terminationGracePeriodSeconds: 12}}
  cause: liveness
oom-in-an-init-container:
  <<: *oom
  script: say 200
  app: {}
  pod:
    initContainers:
      - {name: migrate, image: "readylatch-test-app:1", command: [sh, -c, sleep 3; exec tail /dev/zero],
         resources: {limits: {memory: 48Mi}}, securityContext: {allowPrivilegeEscalation: false}}
crash-after-a-resize-in-place:
  script: say 200; first && nap 25 && exit 4
  app: {resources: {limits: {cpu: 500m}}}
  then: kubectl patch pod $POD --subresource resize -p '{"spec":{"containers":[{"name":"app","resources":{"limits":{"cpu":"600m"}}}]}}'
  cause: exited
debug-container-fails:
  script: say 200
  then: kubectl debug $POD --image readylatch-test-app:1 --profile baseline -- sh -c 'exit 9'
drained:
  script: code=1; say 200
  then: >-
    echo '{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":"'$POD'"}}' |
    kubectl create --raw /api/v1/namespaces/$(kubectl get pod $POD -o jsonpath={.metadata.namespace})/pods/$POD/eviction -f -
job-whose-neighbour-fails: {<<: *job, script: nap 15; exit 0, neighbour: {command: [sh, -c, "sleep 3; exit 4"]}, spec: {backoffLimit: 0}}
job-with-its-own-sidecar:
  <<: *job
  script: nap 3; exit 0
  pod:
    restartPolicy: Never
    initContainers:
      - {name: proxy, image: "readylatch-test-app:1", restartPolicy: Always,
         command: [sh, -c, "trap 'exit 1' TERM; sleep 1d & wait"], securityContext: {allowPrivilegeEscalation: false}}
  cause: null
job-with-no-such-command: {<<: *job, app: {command: [no-such-command], livenessProbe: null}, cause: start_failed}
job-whose-hook-fails: {<<: *job, script: say 200, app: {livenessProbe: null, lifecycle: {postStart: {exec: {command: [sh, -c, exit 7]}}}}, cause: hook_failed}
job-is-suspended: {<<: *job, script: code=1; say 200, then: "kubectl patch job/$NAME -p '{\"spec\":{\"suspend\":true}}'", cause: null}
job-is-killed-while-starting:
  <<: *job
  script: nap 20; say 200
  app: {startupProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 2}}
  cause: startup
  advice: killed_while_starting
  with_sidecar: {cause: null, advice: null, latch: true}
missing-working-directory: {script: say 200, app: {workingDir: /bin/busybox}, cause: start_failed}
runtime-restart: &runtime {script: say 200, disturbs: kill -KILL $(cat $NODE_DIR/containerd.pid)}
runtime-restart-in-a-crash-loop: {<<: *runtime, script: say 200; nap 7; exit 1, cause: exited}
runtime-restart-then-hang: {<<: *runtime, script: code=0; say 200; first && nap 35 && hang, cause: liveness}
wrong-scheme: &wrong-protocol
  script: say 200
  app: {livenessProbe: &tls {httpGet: {scheme: HTTPS}}, readinessProbe: *tls}
  cause: liveness
  advice: never_passed
  with_sidecar: *in-the-log
wrong-grpc-service:
  <<: *wrong-protocol
  script: test-app & wait
  app: {livenessProbe: &typo {httpGet: null, grpc: {port: 9090, service: typo}}, readinessProbe: *typo}
http-probe-of-a-grpc-port:
  <<: *wrong-protocol
  script: test-app & wait
  app: {livenessProbe: &h2 {httpGet: {port: 9090}}, readinessProbe: *h2}
