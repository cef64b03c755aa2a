//! `readylatch history`: what has restarted, and why.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use clap::Args;
use model::{
    Cause,
    duration::{self, rough},
};
use runtime::terminal::{CliError, note, say, say_json};
use serde::Serialize;

use super::{
    reports::{ReportFlags, Reports},
    table::{self, NONE},
};
use crate::{
    report::{Report, Restarts, SEVERAL, Spared},
    time::{self, UnixTime, rfc3339},
};

const SPARED_BY: &str = Cause::PeersFailing.into_str();

#[derive(Args)]
#[group(skip)]
pub struct HistoryArguments {
    /// How far back to look. The record is kept for 7 days
    #[arg(long, value_name = "D", default_value = "24h", value_parser = duration::parse_positive)]
    since: Duration,
    #[command(flatten)]
    record: ReportFlags,
}

#[derive(Serialize)]
struct History<'a> {
    /// The oldest comes first.
    restarts: Vec<Item<'a>>,
    /// The restarts that the hold on peers has spared.
    spared: Vec<Item<'a>>,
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
    cause: &'static str,
    exit_code: Option<i32>,
    message: &'a str,
}

impl Item<'_> {
    fn in_words(&self, count: u64) -> String {
        if self.cause == SPARED_BY { format!("{count} spared") } else { count.to_string() }
    }
}

pub async fn history(HistoryArguments { since, record }: HistoryArguments) -> Result<(), CliError> {
    let now = time::whole_seconds(time::now());
    let Reports { cluster, is_json, reports, beginning } = record.read(now).await?;
    let history = History::of(&reports, now.saturating_sub(since));
    match cluster.target.names.len() {
        _ if is_json => say_json(&history)?,
        _ if history.items().is_empty() => {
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
        let (mut restarts, mut spared) = (Vec::new(), Vec::new());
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
                let (pod, cause) = (pod.as_deref(), cause.into());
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
            for &Spared { ref container, first_at, at, count } in
                status.spared.iter().filter(|it| it.at >= from)
            {
                let (cause, message) = (
                    SPARED_BY,
                    "they were held while their peers failed too, and got well with no restart",
                );
                spared.push(Item {
                    namespace,
                    workload,
                    pod: None,
                    container,
                    at,
                    first_at,
                    count,
                    cause,
                    exit_code: None,
                    message,
                });
            }
        }
        [&mut restarts, &mut spared]
            .into_iter()
            .for_each(|items| items.sort_by_key(|it| (it.first_at, it.at)));
        Self { restarts, spared }
    }

    fn items(&self) -> Vec<&Item<'a>> {
        let mut items = Vec::from_iter(self.restarts.iter().chain(&self.spared));
        items.sort_by_key(|it| (it.first_at, it.at));
        items
    }

    fn timeline(&self) -> String {
        let rows = self.items().into_iter().map(|it| {
            [
                time::timestamp(it.first_at),
                if it.at > it.first_at { rough(it.at - it.first_at) } else { NONE.into() },
                it.pod.unwrap_or(SEVERAL).into(),
                it.container.into(),
                it.in_words(it.count),
                it.cause.into(),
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
        for item in self.items() {
            let workload = (item.namespace, item.workload);
            let (count, last) =
                groups.entry((workload, item.container, item.cause)).or_insert((0, item));
            *last = std::cmp::max_by_key(*last, item, |it| it.at);
            *count = item.count.saturating_add(*count);
            let total = totals.entry(workload).or_default();
            *total = total.saturating_add(if item.cause == SPARED_BY { 0 } else { item.count });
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
                &last.in_words(count),
                last.cause,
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
