//! The manifests in docs/guide.md do what it says.

use crate::{
    namespace::Namespace,
    support::{
        assert_has,
        process::{readylatch, run_with_input},
        sleep_ms, yaml_blocks,
    },
};

#[test]
fn the_guides_pods_boot_are_restarted_with_a_reason_and_can_be_paused() {
    let namespace = Namespace::new();
    // The examples leave out the security contexts that `restricted` asks for.
    namespace.enforce_only_baseline();
    let [by_hand, with_progress] = yaml_blocks("docs/guide.md").try_into().unwrap();
    let stuck =
        with_progress.replace("name: migrate", "name: stuck").replace("sleep 2", "sleep 1d");
    namespace.apply(by_hand);
    for manifest in [with_progress, stuck] {
        namespace.apply(run_with_input(&mut readylatch("inject"), manifest.as_bytes()).ok());
    }
    let [shop, migrate, stuck] = ["shop", "migrate", "stuck"].map(|name| namespace.pod(name));
    shop.becomes_ready_after(0);
    migrate.becomes_ready_after(0);
    namespace.until("the stuck boot is restarted", || stuck.restarts() > 0);
    assert_has(&stuck.log(), "the boot has stalled for longer than 10s");

    shop.readylatch("pause 30m");
    shop.shell("rm /tmp/healthz");
    // Twice the time that its liveness probe allows.
    sleep_ms(12_000);
    assert_eq!(shop.restarts(), 0);
    shop.readylatch("resume");
    shop.becomes_ready_after(1);
    for part in [
        "(generation 2, ",
        "liveness failed 3 times in a row: GET http://",
        "/healthz answered 404",
    ] {
        assert_has(&shop.readylatch("status"), part);
    }
}
