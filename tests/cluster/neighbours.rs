//! The webhook beside the other things that act on pods and on its own configuration.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    manifest::{app_of, has_sidecar, pod, sidecar_of},
    other_webhook::OtherWebhook,
    release::{CONFIGURATION, Release, admitted},
    support::{
        assert_has,
        process::{run, run_with_input},
    },
};

/// As a webhook that is older than native sidecars does, and as VPA's does.
fn drop_restart_policy_and_add_requests(pod: &mut Value) -> Result<(), &'static str> {
    for container in pod["spec"]["initContainers"].as_array_mut().into_iter().flatten() {
        container.as_object_mut().unwrap().remove("restartPolicy");
    }
    app_of(pod)["resources"] = json!({"requests": {"cpu": "100m"}});
    Ok(())
}

#[test]
#[ignore = "needs the throwaway node"]
fn a_second_apply_a_later_webhook_and_helms_hooks_all_work() {
    let release = Release::prepare("helm");
    let (own, shop) = (&release.own, &release.shop);
    release.install("");
    release.injects();
    assert_eq!(
        own.get(CONFIGURATION)["metadata"]["annotations"]["admissions.enforcer/disabled"],
        "true"
    );

    // A bare pod, by each of the four ways to apply it twice.
    let bare = |name: &str| {
        let mut pod = pod(name, 0);
        pod["spec"]["schedulerName"] = "none".into();
        app_of(&mut pod)["livenessProbe"] = json!({"tcpSocket": {"port": 8080}});
        app_of(&mut pod)["startupProbe"] = json!({"exec": {"command": ["true"]}});
        app_of(&mut pod)["lifecycle"] = json!({"postStart": {"exec": {"command": ["true"]}}});
        pod
    };
    let chart = tempfile::tempdir().unwrap();
    std::fs::create_dir(chart.path().join("templates")).unwrap();
    std::fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: a, version: 1.0.0}")
        .unwrap();
    std::fs::write(
        chart.path().join("templates/pod.yaml"),
        format!("{:#}", bare("{{.Release.Name}}")),
    )
    .unwrap();
    for _ in 0..2 {
        shop.apply(bare("client"));
        shop.pipe("apply --server-side -f -", bare("server"));
        for helm in ["helm", "helm3"] {
            run(Command::new(helm)
                .args(["upgrade", "--install", helm, "-n", &shop.name])
                .arg(chart.path()))
            .ok();
        }
    }
    let pods = shop.pods("");
    assert!(pods.len() == 4 && pods.iter().all(has_sidecar));
    let mut changed = bare("client");
    app_of(&mut changed)["livenessProbe"]["periodSeconds"] = 77.into();
    assert_has(
        &run_with_input(&mut shop.command("apply -f -"), changed.to_string().as_bytes()).err,
        "Forbidden",
    );

    let other = OtherWebhook::start(shop, drop_restart_policy_and_add_requests);
    shop.until("the other webhook acts", || {
        admitted(shop, &pod("a", 0)).to_string().contains("100m")
    });
    assert_eq!(
        sidecar_of(&mut admitted(shop, &pod("a", 0)))["resources"]["requests"]["cpu"],
        "10m"
    );
    drop(other);

    let chart = crate::support::in_project("deploy/chart");
    let refused = release
        .helm(&format!("upgrade readylatch {chart} --reuse-values --set defaults.max-hold=53w"));
    assert_ne!(refused.code, 0);
    assert_has(
        &format!("{}{}", refused.out, refused.err),
        "--max-hold: a duration is at most 365d",
    );
    assert_eq!(own.get("deployment/readylatch")["metadata"]["generation"], 1);

    release.helm("test readylatch").ok();
    own.kubectl("scale deployment/readylatch --replicas 0");
    own.until("the webhook is down", || release.replicas().is_empty());
    let failed = release.helm("test readylatch");
    assert_ne!(failed.code, 0);
    assert_has(&format!("{}{}", failed.out, failed.err), "On EKS Fargate");
    own.until("only the controller and the test have a pod", || own.pod_names().len() == 2);
}

#[test]
#[ignore = "needs the throwaway node"]
fn the_chart_of_the_last_release_is_upgraded_with_its_values() {
    for helm in ["helm3", "helm"] {
        let release = Release::prepare(helm);
        let old_chart = crate::support::in_project("target/images/last-release-chart");
        release
            .helm(&format!("install readylatch {old_chart} --set image=readylatch:0.3.0 --wait"))
            .ok();
        release.injects();
        let stored = include_str!("../fixtures/release-0.3.0/probereport.json");
        let today = &humantime::format_rfc3339_seconds(crate::support::wall_clock()).to_string();
        let times = regex_lite::Regex::new(r"\d{4}-[\d:T-]+Z").unwrap();
        let mut stored: Value = serde_json::from_str(&times.replace_all(stored, today)).unwrap();
        stored["metadata"] = json!({"name": stored["metadata"]["name"]});
        release.shop.apply(&stored);
        release.install("--reuse-values");
        release.own.until("the old replicas have gone", || release.replicas().len() == 2);
        let version = env!("CARGO_PKG_VERSION");
        release.shop.until("pods get the new sidecar", || {
            admitted(&release.shop, &pod("a", 0))
                .to_string()
                .contains(&format!("readylatch:{version}"))
        });
        assert_eq!(release.shop.reports()[0]["status"], stored["status"]);
        assert_has(&release.shop.readylatch("history").ok(), "deployment/slow-app");
        release.helm("test readylatch --logs").ok();
    }
}
