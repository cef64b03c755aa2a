//! The examples in deploy/, many at once.

use crate::{manifest::sidecar_list, namespace::Namespace};

#[test]
fn twenty_slow_pods_in_each_layout_roll_out_with_no_failed_hook_and_no_restart() {
    let namespace = Namespace::with_the_node_to_itself();
    let layouts: &[&str] =
        if sidecar_list() == "containers" { &["classic"] } else { &["native", "classic"] };
    for layout in layouts {
        namespace.apply_example(layout);
        namespace.kubectl(&format!("scale deployment/{layout} --replicas 20"));
    }
    for layout in layouts {
        namespace.kubectl(&format!("rollout status deployment/{layout} --timeout 300s"));
    }
    assert_eq!((namespace.pods("").len(), namespace.restarts()), (20 * layouts.len(), 0));
    assert!(namespace.items("events --field-selector reason=FailedPostStartHook").is_empty());
    assert!(!namespace.items("events --field-selector reason=Started").is_empty());
}
