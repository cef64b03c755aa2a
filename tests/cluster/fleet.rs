//! The commands across pods, against a real Deployment.

use std::process::Command;

use serde_json::json;

use crate::{
    manifest::{injected, pod, sidecar_of, workload},
    namespace::Namespace,
    support::{
        assert_has,
        fleet::column,
        process::{binary, run},
    },
};

fn roll_out_shop(namespace: &Namespace, flags: &str) -> [String; 2] {
    let mut shop = workload("apps/v1", "Deployment", pod("shop", 0));
    shop["spec"]["replicas"] = 2.into();
    // A dump gets half of this.
    shop["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 30.into();
    namespace.apply(injected(flags, shop));
    namespace.kubectl("rollout status deployment/shop --timeout 240s");
    namespace.pod_names().try_into().unwrap()
}

#[test]
fn a_deployment_is_shown_paused_drained_and_resumed_pod_by_pod() {
    let namespace = Namespace::unique();
    let [first, second] = &roll_out_shop(&namespace, r#"--on-kill ["echo","evidence"]"#);
    let status = || namespace.readylatch("status deploy/shop").ok();
    assert_eq!(column(&status(), "PHASE"), ["ready"; 2]);

    let by_hand = namespace.pod(first).exec("readylatch", &["readylatch", "pause", "1m"]);
    assert_has(&by_hand.err, &format!("this covers only the pod whose host name is {first};"));
    let paused = namespace.readylatch("pause 30m deploy/shop --reason breakpoint").ok();
    for name in [first, second] {
        assert_has(&paused, &format!("pod {name}, container app: liveness paused for 30m"));
        assert_has(&namespace.pod(name).log(), "breakpoint (asked by ");
        assert!(!namespace.pod(name).log().contains("unknown user"));
    }
    namespace.pod(second).shell("touch /tmp/break");
    namespace.until("it is unready", || namespace.pod(second).app()["ready"] == false);
    assert_eq!(column(&status(), "HOLD"), ["paused"; 2]);
    namespace.add_viewer();
    let view = || namespace.readylatch("status deploy/shop --as viewer").ok();
    assert_eq!(column(&view(), "HOLD"), ["paused"; 2]);
    assert_has(column(&view(), "LEFT")[0], "m");
    namespace.until("the log has the app's words", || view().contains("GET http://"));
    assert_has(&namespace.readylatch(&format!("drain 1h {first}")).err, "add --force");
    assert_eq!(namespace.restarts(), 0);

    assert_eq!(namespace.readylatch("resume -l app=shop").ok().matches("resumed").count(), 2);
    namespace.pod(second).becomes_ready_after(1);
    assert_eq!(column(&status(), "RESTARTS"), ["0", "1"]);
    assert_has(column(&status(), "REASON")[1], "liveness failed 3 times in a row: GET http://");
    assert_eq!(column(&view(), "PHASE"), ["ready"; 2]);
    assert_has(column(&view(), "REASON")[1], "liveness failed 3 times in a row: GET http://");
    let dumps = namespace.readylatch("dump deploy/shop").ok();
    assert!(dumps.starts_with(&format!("==> pod {second} <==")) && dumps.contains("\nevidence"));

    namespace.readylatch(&format!("drain 1h pod/{second}")).ok();
    assert_has(&namespace.readylatch(&format!("drain 1h {first}")).err, "add --force");
    namespace.until("it is drained", || namespace.pod(second).app()["ready"] == false);
    assert_eq!(column(&status(), "POD"), [second, first]);
    assert_eq!(namespace.pod(first).app()["ready"], true);
}

#[test]
#[ignore = "needs the throwaway node"]
fn the_plugin_names_pods_that_it_cannot_ask_and_the_rights_that_are_missing() {
    let namespace = Namespace::unique();
    roll_out_shop(&namespace, "");
    let mut bad_tag = injected("--image readylatch:no-such-tag", pod("bad-tag", 0));
    sidecar_of(&mut bad_tag)["imagePullPolicy"] = "Never".into();
    namespace.start(bad_tag);
    let mut missed = pod("missed", 0);
    missed["metadata"]["annotations"] = json!({"readylatch/inject": "true"});
    namespace.start(missed);

    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(binary(), folder.path().join("kubectl-readylatch")).unwrap();
    let config = folder.path().join("config");
    std::fs::copy(std::env::var("KUBECONFIG").unwrap(), &config).unwrap();
    let kubectl = |arguments: &str| {
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("kubectl");
        run(command.args(arguments.split(' ')).env("PATH", path).env("KUBECONFIG", &config))
    };
    kubectl(&format!("config set-context --current --namespace {}", namespace.name)).ok();
    namespace.until("the tag is missed", || {
        kubectl("readylatch status").out.contains("ErrImageNeverPull")
    });
    let ran = kubectl("readylatch status");
    assert_eq!(column(&ran.out, "PHASE"), ["pending", "no-sidecar", "ready", "ready"]);
    assert_eq!(ran.code, 0);
    assert_has(&kubectl("readylatch status -A").out, &format!("{}   ", namespace.name));

    namespace.kubectl("create serviceaccount on-call");
    let token = namespace.kubectl("create token on-call");
    kubectl(&format!("config set-credentials admin --token {}", token.trim())).ok();
    let grant = |name: &str, rights: &str| {
        namespace.kubectl(&format!("create role {name} {rights}"));
        let account = format!("--serviceaccount {}:on-call", namespace.name);
        namespace.kubectl(&format!("create rolebinding {name} --role {name} {account}"));
    };
    let pause = || kubectl("readylatch pause 1m deploy/shop");
    assert_has(&pause().err, "not allowed: deployments.apps \"shop\" is forbidden");
    grant("look", "--verb get,list --resource pods,deployments");
    namespace
        .until("only exec is missing", || pause().err.contains("was not changed: not allowed: "));
    grant("exec", "--verb create --resource pods/exec");
    namespace.until("those rights are enough", || pause().code == 0);
}
