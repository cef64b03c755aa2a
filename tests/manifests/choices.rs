//! Flags and annotations.

use serde_json::json;

use super::*;
use crate::support::assert_has;

#[test]
fn liveness_alone_can_be_redirected_and_readiness_still_sets_the_latch() {
    let original = pod(&format!("{LIVE}, {READY}"));
    let out = injected("--probes live", &original);
    assert_eq!(app(&out)["readinessProbe"], app(&original)["readinessProbe"]);
    assert_eq!(app(&out)["livenessProbe"]["httpGet"]["path"], "/livez");
    assert_eq!(gates(&out)["app"]["readiness"][0]["httpGet"]["path"], "/ready");
}

#[test]
fn containers_can_be_chosen() {
    let original = pod_with("", &format!("{{name: a, {LIVE}}}, {{name: b, {LIVE}}}"));
    let out = injected("--containers b", &original);
    assert_eq!(app(&out), app(&original));
    assert_eq!(Vec::from_iter(gates(&out).as_object().unwrap().keys()), ["b"]);
}

#[test]
fn grpc_and_exec_probes_keep_their_style_unless_told_otherwise() {
    let own = pod("livenessProbe: {exec: {command: [a]}}, readinessProbe: {grpc: {port: 1}}");
    let plain = pod(&format!("{LIVE}, {READY}"));
    for (out, wrapped) in
        [(injected("", &own), " -- a"), (injected("--style live=exec,ready=grpc", &plain), "")]
    {
        assert_eq!(app(&out)["readinessProbe"]["grpc"], json!({"port": 7311, "service": "readyz"}));
        assert_eq!(
            words(&app(&out)["livenessProbe"]["exec"]["command"]),
            format!(
                "/readylatch/readylatch probe live --state-dir /readylatch --timeout 1s{wrapped}"
            )
        );
    }
}

#[test]
fn enforce_after_is_30m_or_the_native_budget_unless_a_limit_is_given() {
    let patient = "livenessProbe: {tcpSocket: {port: 1}, initialDelaySeconds: 3570}";
    for (flags, probe, limit) in [
        ("", LIVE, Some("30m")),
        ("", patient, Some("1h")),
        ("--enforce-after never", LIVE, Some("never")),
        ("--startup-deadline 5m", LIVE, None),
    ] {
        let gates = gates(&injected(flags, &pod(probe)));
        assert_eq!(gates["app"]["enforceAfter"].as_str(), limit, "{flags} {probe}");
    }
}

#[test]
fn a_limit_that_no_liveness_probe_would_meet_is_pointed_out() {
    let said = |probe| ran("inject --startup-deadline 5m", &pod(probe)).err;
    assert_eq!([READY, LIVE].map(|probe| said(probe).contains("no limit can act")), [true, false]);
}

#[test]
fn annotations_outrank_flags_and_can_name_a_container() {
    let both = pod_with("", &format!("{{name: a, {LIVE}}}, {{name: b, {LIVE}}}"));
    let both = annotated("{readylatch/enforce-after: 1h, readylatch/enforce-after.b: 2h}", both);
    let gates = gates(&injected("--enforce-after 5m", &both));
    assert_eq!([&gates["a"]["enforceAfter"], &gates["b"]["enforceAfter"]], ["1h", "2h"]);
}

#[test]
fn never_for_one_container_overrides_a_limit_for_all() {
    let both = pod_with("", &format!("{{name: web, {LIVE}}}, {{name: db, {LIVE}}}"));
    for (annotations, key) in [
        (
            "{readylatch/startup-deadline: 5m, readylatch/startup-deadline.db: never}",
            "startupDeadline",
        ),
        (
            "{readylatch/stall-timeout: 5m, readylatch/stall-timeout.db: never, readylatch/progress: 'http://:1/'}",
            "stallTimeout",
        ),
        ("{readylatch/stall-timeout: 5m, readylatch/progress.web: 'http://:1/'}", "stallTimeout"),
    ] {
        let gates = gates(&injected("", &annotated(annotations, both.clone())));
        assert_eq!(gates["web"][key], "5m");
        assert_eq!(
            Vec::from_iter(gates["db"].as_object().unwrap().keys()),
            ["liveness", "enforceAfter", "readinessFollowsLiveness", "livenessFailureThreshold"]
        );
    }
}

#[test]
fn a_progress_file_brings_its_volume_to_the_sidecar() {
    let original = pod(&format!("{LIVE}, volumeMounts: [{{name: data, mountPath: /data}}]"));
    let out = injected("--progress file:///data/log --stall-timeout 1m", &original);
    assert_eq!(
        sidecar(&out)["volumeMounts"][1],
        yaml("{name: data, mountPath: /data, readOnly: true}")
    );
    assert_has(
        &ran("inject --progress file:///tmp/log --stall-timeout 1m", &original).err,
        "put it on a volume",
    );
}

#[test]
fn what_is_left_alone_is_told_why_and_fails_strict_unless_it_asked_to_be() {
    let live = format!("{{name: app, {LIVE}}}");
    let mut unknown = json!({"apiVersion": "x.test/v1", "kind": "Deployment"});
    unknown["spec"]["template"] = pod(LIVE);
    for (original, why, strict_code) in [
        (pod(""), "it has no probes", 0),
        (annotated("readylatch/inject: 'false'", pod(LIVE)), "opts out", 0),
        (pod("livenessProbe: {tcpSocket: {port: 1, host: db}}"), "has a host", 1),
        (pod_with("hostNetwork: true", &live), "--port", 1),
        (pod(&format!("{LIVE}, ports: [{{containerPort: 7311}}]")), "--port", 1),
        (pod_with("os: {name: windows}", &live), "Windows", 1),
        (unknown, "does not know", 1),
    ] {
        let left = ran("inject", &original);
        assert_has(&left.err, why);
        assert_eq!(left.ok(), original.to_string());
        let strict = ran("inject --strict", &original);
        assert_eq!((strict.code, strict.out.is_empty()), (strict_code, strict_code == 1), "{why}");
    }
    let on_host = injected("--port 9000", &pod_with("hostNetwork: true", &live));
    assert_has(&words(&sidecar(&on_host)["args"]), "--listen 9000");
}

#[test]
fn an_injected_workload_that_opts_out_is_ejected() {
    let mut original = object("apps/v1", "Deployment", "{template: {metadata: {}}}");
    original["spec"]["template"]["spec"] = pod(LIVE)["spec"].take();
    for holder in ["/metadata", "/spec/template/metadata"] {
        for map in ["labels", "annotations"] {
            let opt_out = |mut workload: Value| {
                workload.pointer_mut(holder).unwrap()[map]["readylatch/inject"] = "false".into();
                workload
            };
            for input in [injected("", &original), original.clone()] {
                assert_eq!(
                    rewritten("inject --strict", &opt_out(input)),
                    opt_out(original.clone())
                );
            }
        }
    }
}

#[test]
fn a_misspelt_container_is_refused_and_never_costs_a_sidecar() {
    let two = pod_with("", &format!("{{name: app, {LIVE}}}, {{name: worker, {LIVE}}}"));
    let other = pod_with("", &format!("{{name: ap, {LIVE}}}"));
    for (flags, input) in [
        ("--strict --containers ap", injected("", &pod(LIVE))),
        ("--containers ap", pod(LIVE)),
        ("--containers app,wroker", injected("", &two)),
        ("--containers ap", json!({"kind": "List", "items": [injected("", &two), other]})),
        ("", annotated("readylatch/containers: ap", pod(LIVE))),
    ] {
        let refused = ran(&format!("inject {flags}"), &input);
        assert_eq!((refused.code, refused.out.as_str()), (2, ""), "{flags}");
        assert_has(&refused.err, "no container");
    }
    let some_have_it = json!({"kind": "List", "items": [two, pod(LIVE)]});
    ran("inject --strict --containers worker", &some_have_it).ok();
}

#[test]
fn a_pattern_with_no_text_to_match_is_refused() {
    let activity = "--stall-timeout 1m --progress activity";
    for (flags, annotations) in [
        (&*format!("{activity} --progress-pattern x"), "{}"),
        ("--progress-pattern x", "{}"),
        ("--stall-timeout 1m --progress tcp://:80 --progress-pattern x", "{}"),
        (activity, "readylatch/progress-pattern.app: x"),
    ] {
        let refused = ran(&format!("inject {flags}"), &annotated(annotations, pod(LIVE)));
        assert_eq!(refused.code, 2, "{flags}");
        assert_has(&refused.err, "`progress-pattern` needs");
    }
    // The pattern of an earlier inject ends with the progress that it was for.
    let earlier =
        injected("--stall-timeout 1m --progress http://:1/ --progress-pattern x", &pod(LIVE));
    assert_eq!(rewritten("inject --progress activity", &earlier), injected(activity, &pod(LIVE)));
}

#[test]
fn the_patch_form_names_what_it_removes() {
    let original = pod("livenessProbe: {tcpSocket: {port: 1}}");
    let patch = rewritten("inject --patch", &original);
    assert_eq!(app(&patch)["livenessProbe"].get("tcpSocket"), Some(&Value::Null));
    let back = rewritten("eject --patch", &injected("", &original));
    assert_eq!(app(&back)["livenessProbe"].get("httpGet"), Some(&Value::Null));
    assert_eq!(back["spec"].get("initContainers"), Some(&Value::Null));
}

#[test]
fn no_probes_gives_a_pod_with_neither_sidecar_nor_probes() {
    let original = pod(&format!("{LIVE}, {READY}"));
    assert_eq!(rewritten("eject --no-probes", &injected("", &original)), pod(""));
    for by_hand in
        [include_str!("../../deploy/native.yaml"), include_str!("../../deploy/http-hook.yaml")]
    {
        let left = yaml(&ran("eject --no-probes", by_hand).ok()).to_string();
        assert!(
            !["readylatch", "Probe", "postStart"].iter().any(|word| left.contains(word)),
            "{left}"
        );
    }
}

#[test]
fn a_namespace_in_the_input_outranks_the_flags_and_is_outranked_by_the_pod() {
    let namespace = |annotations| annotated(annotations, object("v1", "Namespace", "{}"));
    let settings = namespace("{readylatch/enforce-after: 2h, readylatch/max-hold.other: 1m}");
    let own = annotated("{readylatch/enforce-after: 3h}", pod(LIVE));
    for (pod, limit) in [(pod(LIVE), "2h"), (own, "3h")] {
        let (injected, _) =
            injected_among("--enforce-after 1h", &pod, std::slice::from_ref(&settings));
        assert_eq!(gates(&injected)["app"]["enforceAfter"], limit);
    }
    let items = [pod(LIVE), namespace("{readylatch/observe: maybe}")];
    let refused = ran("inject", &json!({"apiVersion": "v1", "kind": "List", "items": items}));
    assert_has(&refused.err, "Pod/shop: its namespace's setting readylatch/observe: ");
    assert_eq!(refused.code, 2);
}
