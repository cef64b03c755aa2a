//! `readylatch history`: what has restarted, and why.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use clap::Args;
use serde::Serialize;

use super::{
    record::{Record, RecordFlags},
    table::{self, NONE},
};
use crate::{
    api::{
        duration::{self, rough},
        ending::EndCause,
        terminal::{CliError, note, say, say_json},
    },
    kube::{
        report::{Report, Restarts},
        time::{self, UnixTime, rfc3339},
    },
};

#[derive(Args)]
#[group(skip)]
pub struct HistoryArguments {
    /// How far back to look. The record is kept for 7 days
    #[arg(long, value_name = "D", default_value = "24h", value_parser = duration::parse_positive)]
    since: Duration,
    #[command(flatten)]
    record: RecordFlags,
}

#[derive(Serialize)]
struct History<'a> {
    /// The oldest comes first.
    restarts: Vec<Item<'a>>,
}

/// Equal restarts, of which the last was `at` that time.
#[derive(Serialize)]
struct Item<'a> {
    namespace: &'a str,
    workload: &'a str,
    pod: Option<&'a str>,
    container: &'a str,
    #[serde(with = "rfc3339")]
    at: UnixTime,
    #[serde(with = "rfc3339")]
    first_at: UnixTime,
    count: u64,
    cause: EndCause,
    exit_code: Option<i32>,
    message: &'a str,
}

pub async fn history(HistoryArguments { since, record }: HistoryArguments) -> Result<(), CliError> {
    let now = time::whole_seconds(time::now());
    let Record { cluster, is_json, reports, beginning } = record.read(now).await?;
    let history = History::of(&reports, now.saturating_sub(since));
    match cluster.target.names.len() {
        _ if is_json => say_json(&history)?,
        _ if history.restarts.is_empty() => {
            note(&format!("no restart was recorded here in the last {}", rough(since)))
        }
        1 => say(&history.timeline())?,
        _ => say(&history.summary(cluster.spans_namespaces(), now))?,
    }
    note(&beginning);
    Ok(())
}

impl<'a> History<'a> {
    fn of(reports: &'a [Report], from: UnixTime) -> Self {
        let mut restarts = Vec::new();
        for Report { metadata, spec, status } in reports {
            let (namespace, workload) =
                (metadata.namespace.as_deref().unwrap_or_default(), &spec.workload);
            for entry in status.restarts.iter().filter(|entry| entry.at >= from) {
                let Restarts {
                    ref pod,
                    ref container,
                    first_at,
                    at,
                    count,
                    cause,
                    exit_code,
                    ref message,
                    ..
                } = *entry;
                let pod = pod.as_deref();
                restarts.push(Item {
                    namespace,
                    workload,
                    pod,
                    container,
                    at,
                    first_at,
                    count,
                    cause,
                    exit_code,
                    message,
                });
            }
        }
        restarts.sort_by_key(|it| (it.first_at, it.at));
        Self { restarts }
    }

    fn timeline(&self) -> String {
        let rows = self.restarts.iter().map(|it| {
            [
                time::timestamp(it.first_at),
                if it.at > it.first_at { rough(it.at - it.first_at) } else { NONE.into() },
                it.pod.unwrap_or("(several)").into(),
                it.container.into(),
                it.count.to_string(),
                <&str>::from(it.cause).into(),
                it.message.into(),
            ]
        });
        table::render(
            ["TIME", "OVER", "POD", "CONTAINER", "RESTARTS", "CAUSE", "MESSAGE"],
            rows,
            |_| false,
        )
    }

    /// A row for each cause in each container. The workloads that have restarted most come first.
    fn summary(&self, has_namespaces: bool, now: UnixTime) -> String {
        let (mut totals, mut groups) = (BTreeMap::<_, u64>::new(), BTreeMap::new());
        for item in &self.restarts {
            let workload = (item.namespace, item.workload);
            let (count, last) =
                groups.entry((workload, item.container, item.cause)).or_insert((0, item));
            *last = std::cmp::max_by_key(*last, item, |it| it.at);
            for sum in [count, totals.entry(workload).or_default()] {
                *sum = sum.saturating_add(item.count);
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|((workload, ..), (count, _))| {
            (Reverse(totals.get(workload)), *workload, Reverse(*count))
        });
        let rows = groups.into_iter().map(|(_, (count, last))| {
            let ago =
                format!("{} ago", rough(now.saturating_sub(last.at).max(Duration::from_secs(1))));
            [
                last.namespace,
                last.workload,
                last.container,
                &count.to_string(),
                last.cause.into(),
                &ago,
                last.message,
            ]
            .map(String::from)
        });
        let headings =
            ["NAMESPACE", "WORKLOAD", "CONTAINER", "RESTARTS", "CAUSE", "LAST", "MESSAGE"];
        table::render(headings, rows, |heading| heading == "NAMESPACE" && !has_namespaces)
    }
}
