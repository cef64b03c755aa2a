//! Stories that take too long for CI. They run only if asked for, by `tests/cluster/run long::`.

use serde_json::{Value, json};

use crate::{
    database::Database,
    manifest::{deployment, get, pod, shell, web_replicas, with, with_setting},
    release::Release,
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
    both.iter().for_each(|side| assert_eq!(side.readylatch("advise").ok(), ""));
    for side in both {
        side.until("there is advice", || !side.readylatch("advise").ok().is_empty());
        assert_has(&side.readylatch("advise").ok(), "Its readiness check got a 404 in 3 runs");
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
