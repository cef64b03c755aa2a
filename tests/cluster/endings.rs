//! A container ends in each way, and `status` gives the true cause during its back-off and after it.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};

use crate::{
    manifest::{get, injected, pod, shell, with, with_data},
    namespace::Namespace,
    support::{assert_has, process::run},
};

/// The app's first four runs end by the script. The kubelet counts a back-off from the end of the run
/// before the one that it kills, so after fewer runs it might restart a hung app at once.
fn app(name: &str, at_start: &str, once_ready: &str, fields: Value) -> Value {
    let script = format!(
        r#"run=$(ls /data | wc -l); touch /data/$run
        say() {{ printf 'HTTP/1.0 %s\r\nContent-Length: %s\r\n\r\n%s' $1 ${{#2}} "$2" >/tmp/next; mv /tmp/next /tmp/answer; }}
        fail() {{ say 503 "dial postgres://app:hunter"2"@db/shop failed"; }}
        say 200 ok; [ $run -ge 4 ] || {at_start}
        nc -ll -p 8080 -e sh -c 'cat /tmp/answer; touch /tmp/asked; cat >/dev/null' &
        until [ -e /tmp/asked ]; do sleep 0.2; done; sleep 2
        [ $run -ge 4 ] || {once_ready}
        wait"#
    );
    let app = with(with(pod(name, 0), json!({"command": shell(&script)})), fields);
    injected("--enforce-after 0s --style grpc", with_data(app))
}

/// The first container of each pod whose sidecar has answered.
fn containers(namespace: &Namespace) -> Vec<(String, Value)> {
    let output = namespace.readylatch("status --json").out;
    assert!(!output.contains("hunter2"), "{output}");
    let status: Value = serde_json::from_str(&output).unwrap();
    let answered = status["pods"].as_array().unwrap().iter().filter(|pod| pod["error"].is_null());
    answered.map(|it| (it["name"].as_str().unwrap().into(), it["containers"][0].clone())).collect()
}

/// For each pod, what `status` says once its last run is ready, and while it is down. The kubelet backs off
/// after only some of a probe's kills, so a pod that a probe kills may never be seen down.
fn endings(namespace: &Namespace, count: usize) -> BTreeMap<(String, &'static str), Value> {
    let mut seen = BTreeMap::new();
    namespace.until("each pod has come back", || {
        for (name, mut container) in containers(namespace) {
            let last = if ["unwell", "hung", "slow"].contains(&&*name) { 6 } else { 5 };
            let phase = match (container["generation"].as_u64(), container["phase"].as_str()) {
                (Some(run), Some("down")) if run < last => "down",
                (Some(run), Some("ready")) if run == last => "ready",
                _ => continue,
            };
            // The kubelet reports the exit code a moment later than the sidecar sees the end.
            if container["ending"]["exit_code"].is_number() {
                assert!(phase == "ready" || container["hold"].is_null(), "{container}");
                seen.entry((name, phase)).or_insert_with_key(|key| {
                    println!("{key:?}: {}", container["ending"]);
                    container["ending"].take()
                });
            }
        }
        seen.keys().filter(|(_, phase)| *phase == "ready").count() == count
    });
    seen
}

#[test]
fn status_tells_seven_endings_apart_and_no_output_has_the_password() {
    let namespace = Namespace::unique();
    let hook =
        shell("until [ -e /tmp/answer ]; do sleep 0.1; done; sleep 1; [ -e /data/4 ] || exit 7");
    // A run that outlasts the kubelet's back-off is restarted at once, and is never seen to be down.
    // So each app that a probe kills gets one more run, and the hung one a lower threshold.
    let mut impatient = get("/live");
    impatient["failureThreshold"] = 2.into();
    let [none, quick, startup, memory, own_hook] = [
        json!({}),
        json!({"livenessProbe": impatient}),
        json!({"startupProbe": get("/")}),
        json!({"resources": {"limits": {"memory": "32Mi"}}}),
        json!({"lifecycle": {"postStart": {"exec": {"command": hook}}}}),
    ];
    let hang_five_times = "{ mkdir /data/.again && rm /data/0; : >/tmp/answer; }";
    let fail_five_times = "{ mkdir /data/.again && rm /data/0; fail; }";
    let words = "answered 503: dial postgres://[redacted]@db/shop failed";
    let cases = [
        ("unwell", ":", fail_five_times, &none, "liveness", 143, words),
        ("hung", ":", hang_five_times, &quick, "liveness", 143, "timed out"),
        ("slow", fail_five_times, ":", &startup, "startup", 143, words),
        ("done", ":", "exit 0", &none, "exited", 0, "it exited with code 0"),
        ("crash", ":", "exit 1", &none, "exited", 1, "it exited with code 1"),
        ("greedy", ":", "exec tail /dev/zero", &memory, "oom_killed", 137, "it was OOMKilled"),
        ("hook", ":", ":", &own_hook, "hook_failed", 143, "`sh` exited with code 7"),
    ];
    let pods = cases.map(|(name, at_start, once_ready, fields, ..)| {
        namespace.start(app(name, at_start, once_ready, fields.clone()))
    });
    let seen = endings(&namespace, cases.len());
    for (pod, (name, .., cause, code, words)) in pods.iter().zip(cases) {
        for phase in ["down", "ready"] {
            let Some(ending) = seen.get(&(name.into(), phase)) else {
                assert!(matches!(cause, "liveness" | "startup"), "{name} was never seen {phase}");
                continue;
            };
            assert_eq!((&ending["cause"], &ending["exit_code"]), (&json!(cause), &json!(code)));
            assert_has(ending["message"].as_str().unwrap(), words);
        }
        let message = pod.app()["lastState"]["terminated"]["message"].take();
        assert_eq!(message.is_string(), matches!(cause, "liveness" | "startup"), "{name}");
        let table = namespace.readylatch(&format!("status {name}")).ok();
        assert_has(&table, words);
        let all = [table, pod.readylatch("status"), pod.log(), pod.describe()].concat();
        assert!(!all.contains("hunter2"), "{all}");
    }
}

#[test]
#[ignore = "needs the throwaway node"]
fn status_tells_of_a_killed_sandbox() {
    let namespace = Namespace::unique();
    let mark = format!("{}-sandbox", namespace.name);
    let ending = format!("{{ [ $run = 3 ] && exec sh -c 'sleep 1d; :' {mark}; exit 1; }}");
    let ours = namespace.start(app("ours", ":", &ending, json!({})));
    let find = |arguments: &[&str]| run(Command::new("pgrep").args(arguments)).out;
    let fourth_run = || find(&["-of", &format!("^sh -c sleep 1d; : {mark}$")]);
    namespace.until("the fourth run is ready", || !fourth_run().is_empty());
    let network = |pid: &str| fs::read_link(format!("/proc/{}/ns/net", pid.trim())).ok();
    let (pauses, own) =
        (find(&["-f", "^/bin/busybox sh -c trap exit TERM"]), network(&fourth_run()));
    let pause = pauses.lines().find(|pid| network(pid) == own).unwrap();
    run(Command::new("kill").args(["-KILL", pause])).ok();
    for ending in endings(&namespace, 1).values() {
        assert_has(ending["message"].as_str().unwrap(), "the pod's sandbox was replaced");
    }
    assert_has(&ours.readylatch("status"), "ago: the pod's sandbox was replaced");
}
