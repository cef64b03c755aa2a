//! Stories that take too long for CI. They run only if asked for, by `tests/cluster/run long::`.

mod stories;

use serde_json::{Value, json};

use crate::{
    database::Database,
    manifest::{deployment, get, has_sidecar, pod, shell, web_replicas, with, with_setting},
    release::{Release, admitted},
    support::{assert_has, sleep_ms},
};

#[test]
#[ignore = "needs the throwaway node"]
fn a_wrong_readiness_path_gets_its_advice_after_ten_minutes() {
    let release = Release::prepare("helm");
    let both = [&release.own.another(), &release.shop];
    release.install("");
    release.injects();
    let httpd = shell("touch /tmp/live; exec httpd -f -p 8080 -h /tmp");
    let fields = json!({"command": httpd, "readinessProbe": get("/typo")});
    let mut typo = deployment(with(pod("typo", 0), fields));
    typo["spec"]["replicas"] = 3.into();
    both.iter().for_each(|side| side.apply(&typo));
    sleep_ms(540_000);
    // With the sidecar, a boot that outlasts the app's own probes is reason enough.
    assert_eq!(both[0].readylatch("advise").ok(), "");
    for side in both {
        side.until("there is advice", || !side.readylatch("advise").ok().is_empty());
        assert_has(
            &side.readylatch("advise").ok(),
            "never_passed\n  Its readiness probe has been failing for",
        );
    }
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_canary_that_is_ready_all_through_its_boot_is_not_taken_for_cured() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    let native = release.own.another();
    let database = Database::start(&native);
    release.injects();
    let mut web = web_replicas("web", 3, &database.address);
    web["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] = Value::Null;
    shop.apply(with_setting("probes", "live", with_setting("hold-when", "peers", web)));
    let web = shop.replicas("web");
    web.iter().for_each(|pod| pod.goes_on_passing_liveness(2));
    database.go_down();
    shop.until("the canary is restarted", || shop.restarts() > 0);
    sleep_ms(60_000);
    assert_eq!(shop.restarts(), 1);
    assert_has(&shop.readylatch("status").ok(), "was restarted and has not become ready");
}

#[test]
#[ignore = "needs the throwaway node"]
fn an_old_helm_names_the_causes_of_a_failed_test() {
    let release = Release::prepare("helm3");
    release.install("--set replicas=0");
    let failed = release.helm("test readylatch");
    assert_ne!(failed.code, 0);
    assert_has(&failed.out, "On EKS Fargate");
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_quota_keeps_the_sidecar_out_only_of_the_pods_in_its_scope() {
    let release = Release::prepare("helm");
    let shop = &release.shop;
    release.install("");
    let spec = json!({"hard": {"requests.memory": "100Mi"}, "scopes": ["Terminating"]});
    shop.apply(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "a"}, "spec": spec}));
    let lasting = with(pod("a", 0), json!({"resources": {"requests": {"memory": "99Mi"}}}));
    let mut terminating = lasting.clone();
    terminating["spec"]["activeDeadlineSeconds"] = 600.into();
    shop.until("the quota applies", || {
        release.try_to_create(&terminating).out.contains("would_be_refused")
    });
    assert!(has_sidecar(&admitted(shop, &lasting)));
}
