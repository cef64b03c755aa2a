//! The files in deploy/, applied as they are.

use crate::{
    namespace::Namespace,
    support::{assert_has, in_project},
};

fn roll_out(namespace: &Namespace, name: &str, replicas: usize) {
    namespace.kubectl(&format!("apply -f {}", in_project(&format!("deploy/{name}.yaml"))));
    namespace.kubectl(&format!("scale deployment/{name} --replicas {replicas}"));
}

#[test]
fn twenty_slow_pods_in_each_layout_roll_out_with_no_failed_hook_and_no_restart() {
    let namespace = Namespace::with_the_node_to_itself();
    let layouts = ["native", "classic"];
    layouts.iter().for_each(|layout| roll_out(&namespace, layout, 20));
    for layout in layouts {
        namespace.kubectl(&format!("rollout status deployment/{layout} --timeout 300s"));
    }
    assert_eq!((namespace.items("pods").len(), namespace.restarts()), (40, 0));
    assert!(namespace.items("events --field-selector reason=FailedPostStartHook").is_empty());
    assert!(!namespace.items("events --field-selector reason=Started").is_empty());
}

#[test]
fn an_http_hook_with_a_token_protects_the_second_boot() {
    let namespace = Namespace::new();
    roll_out(&namespace, "http-hook", 1);
    namespace.kubectl("rollout status deployment/http-hook --timeout 300s");
    let pod = namespace.pod(namespace.items("pods")[0]["metadata"]["name"].as_str().unwrap());
    pod.becomes_ready_after(0);
    // As PID 1, httpd takes no signal from within. But a new image restarts a container too.
    namespace.kubectl(&format!("set image pod/{} app=readylatch-test-app:1", pod.name));
    pod.becomes_ready_after(1);
    assert_eq!(pod.gate()["generation"], 2);
    assert_has(&pod.log(), "postStart: generation 2 began");
}
