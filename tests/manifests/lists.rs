//! A large List is cut into pieces, and comes out as if it had been rewritten whole.

use super::*;
use crate::support::assert_has;

const WORKLOAD: &str = include_str!("../../deploy/kustomize/slow-app.yaml");
/// Enough for a List of several pieces.
const MANY: usize = 150;

fn yaml_list(indent: &str, count: usize) -> String {
    let item =
        format!("{indent}- {}\n", WORKLOAD.trim_end().replace('\n', &format!("\n{indent}  ")));
    format!("# Ours.\napiVersion: v1\nitems:\n{}kind: List\n", item.repeat(count))
}

fn json_list(count: usize) -> Value {
    json!({"apiVersion": "v1", "items": vec![yaml(WORKLOAD); count], "kind": "List"})
}

#[test]
fn each_item_of_a_large_list_is_written_as_in_a_small_one() {
    let forms: [&dyn Fn(usize) -> String; 4] = [
        &|count| yaml_list("", count),
        &|count| yaml_list("  ", count).replace('\n', "\r\n"),
        &|count| format!("{:#}", json_list(count)),
        &|count| json_list(count).to_string(),
    ];
    for form in forms {
        let [one, two, many] = [1, 2, MANY].map(|count| ran("inject", &form(count)).ok());
        // The text that one more item adds.
        let shared = one.bytes().zip(two.bytes()).take_while(|(a, b)| a == b).count();
        let item = &two[shared..shared + two.len() - one.len()];
        assert!(many == [&one[..shared], &item.repeat(MANY - 1), &one[shared..]].concat());
    }
}

#[test]
fn a_large_list_keeps_its_anchors_its_settings_its_other_objects_and_its_lines() {
    let range = "- {apiVersion: v1, kind: LimitRange, spec: {limits: [{type: Container, min: {memory: 77Mi}}]}}";
    let list = yaml_list("", MANY).replace(
        "kind: List",
        &format!("{range}\nkind: ResourceList\nfunctionConfig: {{data: {{port: '7400'}}}}"),
    );
    let anchored = list
        .replacen("periodSeconds: 2", "periodSeconds: &p 2", 1)
        .replace("periodSeconds: 2", "periodSeconds: *p");
    for input in [&list, &anchored] {
        let out = ran("inject", input).ok();
        assert_eq!(out.matches("containerPort: 7400").count(), MANY);
        assert_eq!(out.matches("memory: 77Mi").count(), 2 * MANY + 1);
    }
    let (before, after) = list.rsplit_once("port: 8080").unwrap();
    let said = ran("inject", &format!("{before}port: web{after}")).err;
    assert_has(&said, &format!("document 1, line {}: Deployment/slow-app", before.lines().count()));
}

#[test]
fn an_error_has_its_line_in_a_list_that_is_too_large_to_be_read_whole() {
    let filler = format!("- {{kind: Filler, data: [{}]}}\n", "0,".repeat(10_000)).repeat(101);
    let list = yaml_list("", 3).replace("items:\n", &format!("items:\n{filler}"));
    let (before, after) = list.rsplit_once("port: 8080").unwrap();
    let said = ran("inject", &format!("{before}port: web{after}")).err;
    assert_has(&said, &format!("document 1, line {}: Deployment/slow-app", before.lines().count()));
}
