//! `readylatch history`: what has restarted, and why.

use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive, time::Duration};

use clap::{Args, builder::PossibleValuesParser};
use k8s_openapi::jiff::Timestamp;
use model::{
    Cause, EndCause,
    duration::{self, rough},
    text::{inert_line, words_without_digits},
};
use runtime::terminal::{CliError, OutputFlags, note, say, say_json};
use serde::Serialize;
use strum::VariantNames;

use super::{
    reports::{ReportFlags, Reports},
    table::{self, NONE},
};
use crate::{
    report::{REASON_IS_LOST, Report, SEVERAL, Spared},
    time::{self, UnixTime, rfc3339},
};

const MIN_FOR_A_PATTERN: u64 = 3;
const MAX_NOTED_WORKLOADS: usize = 5;

#[derive(Args)]
#[group(skip)]
pub struct HistoryArguments {
    /// How far back to look. The record is kept for 7 days
    #[arg(long, value_name = "D", default_value = "24h", value_parser = duration::parse_positive)]
    since: Duration,
    /// Only those from this time on, such as 2027-01-03T02:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "since")]
    since_time: Option<UnixTime>,
    /// Only those up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until_time: Option<UnixTime>,
    /// Only those with one of these causes
    #[arg(long, value_name = "CAUSE", value_delimiter = ',', value_parser = PossibleValuesParser::new(EndCause::VARIANTS))]
    cause: Vec<String>,
    #[command(flatten)]
    record: ReportFlags,
}

/// In each list the oldest comes first.
#[derive(Default, Serialize)]
struct History {
    restarts: Vec<Item>,
    /// Evicted pods, and containers that have failed and are not restarted.
    ended: Vec<Item>,
    /// The restarts that the hold on peers has spared.
    spared: Vec<Item>,
}

/// Equal endings, of which the last was `at` that time.
#[derive(Default, Serialize)]
struct Item {
    namespace: String,
    workload: String,
    pod: Option<String>,
    container: String,
    node: Option<String>,
    image: Option<String>,
    #[serde(with = "rfc3339")]
    at: UnixTime,
    #[serde(with = "rfc3339")]
    first_at: UnixTime,
    count: u64,
    cause: &'static str,
    exit_code: Option<i32>,
    message: String,
    /// It follows the count in a table, and is empty for restarts.
    #[serde(skip)]
    what: &'static str,
}

pub async fn history(arguments: HistoryArguments) -> Result<(), CliError> {
    let HistoryArguments { since, since_time, until_time, cause, record } = arguments;
    let now = time::whole_seconds(time::now());
    let from = since_time.unwrap_or(until_time.unwrap_or(now).saturating_sub(since));
    let span = from..=until_time.unwrap_or(Duration::MAX);
    if span.is_empty() {
        return Err(CliError::Usage("--until-time is before --since-time".into()));
    }
    let Reports { target, output, reports, scope, beginning } = record.read(now).await?;
    let mut history = History::default();
    for report in reports {
        let key = report.key();
        history.add(report, &span, |it| {
            scope.has(&key, it.pod.as_ref())
                && target.container().is_none_or(|name| name == it.container)
                && (cause.is_empty() || cause.iter().any(|name| name == it.cause))
        });
    }
    for items in [&mut history.restarts, &mut history.ended, &mut history.spared] {
        items.sort_by_key(|it| (it.first_at, it.at));
    }
    let patterns = || if output.no_headers { String::new() } else { history.patterns() };
    match target.names.len() {
        _ if output.is_json() => say_json(&history)?,
        _ if history.items().is_empty() => note(&match since_time.or(until_time) {
            None if cause.is_empty() => {
                format!("no restart was recorded here in the last {}", rough(since))
            }
            _ => "no such restart was recorded here".into(),
        }),
        1 => say(&(history.timeline(&output) + &patterns()))?,
        _ => say(&(history.summary(target.spans_namespaces(), now, &output) + &patterns()))?,
    }
    note(&beginning);
    Ok(())
}

fn parse_time(text: &str) -> Result<UnixTime, &'static str> {
    let at = text.parse::<Timestamp>().ok().and_then(|it| it.as_second().try_into().ok());
    at.map(Duration::from_secs).ok_or("give a time with its zone, such as 2027-01-03T02:00:00Z")
}

fn total<'a>(items: impl IntoIterator<Item = &'a &'a Item>) -> u64 {
    items.into_iter().map(|it| it.count).fold(0, u64::saturating_add)
}

fn grouped<'a, K: Ord>(
    items: impl IntoIterator<Item = &'a Item>,
    key: impl Fn(&'a Item) -> K,
) -> BTreeMap<K, Vec<&'a Item>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    items.into_iter().for_each(|item| groups.entry(key(item)).or_default().push(item));
    groups
}

/// The words that most of them have. The kubelet drops the events of a long crash loop, so those that say only
/// that come last.
fn commonest_reason<'a>(items: &[&'a Item]) -> &'a str {
    let alike =
        grouped(items.iter().copied(), |it| Vec::from_iter(words_without_digits(&it.message)));
    let newest = alike
        .values()
        .filter_map(|items| Some((total(items), *items.iter().max_by_key(|it| it.at)?)));
    let best =
        newest.max_by_key(|(count, it)| (!it.message.contains(REASON_IS_LOST), *count, it.at));
    best.map_or("", |(_, it)| &it.message)
}

impl History {
    fn add(
        &mut self,
        report: Report,
        span: &RangeInclusive<UnixTime>,
        is_wanted: impl Fn(&Item) -> bool,
    ) {
        let Report { metadata, spec, status } = report;
        let of_workload = || Item {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            workload: spec.workload.clone(),
            ..Item::default()
        };
        let lists =
            [(&mut self.restarts, status.restarts, ""), (&mut self.ended, status.ended, " ended")];
        for (items, mut entries, what) in lists {
            entries.retain_mut(|entry| entry.keep_within(span));
            let new = entries.into_iter().map(|entry| {
                // Too few of its times were kept to tell how many fall within the span.
                let is_whole = span.contains(&entry.first_at) && span.contains(&entry.at);
                Item {
                    pod: entry.pod,
                    container: entry.container,
                    node: entry.node,
                    image: entry.image,
                    at: entry.at,
                    first_at: entry.first_at,
                    count: entry.count,
                    cause: entry.cause.into(),
                    exit_code: entry.exit_code,
                    message: entry.message,
                    what: if is_whole || !what.is_empty() { what } else { " at most" },
                    ..of_workload()
                }
            });
            items.extend(new.filter(&is_wanted));
        }
        let spared =
            status.spared.into_iter().map(|Spared { container, first_at, at, count }| Item {
                container,
                at,
                first_at,
                count,
                cause: Cause::PeersFailing.into_str(),
                message:
                    "they were held while their peers failed too, and got well with no restart"
                        .into(),
                what: " spared",
                ..of_workload()
            });
        self.spared
            .extend(spared.filter(|it| {
                it.at >= *span.start() && it.first_at <= *span.end() && is_wanted(it)
            }));
    }

    fn items(&self) -> Vec<&Item> {
        let mut items = Vec::from_iter(self.restarts.iter().chain(&self.ended).chain(&self.spared));
        items.sort_by_key(|it| (it.first_at, it.at));
        items
    }

    /// A note where most restarts of a workload share a node or an image, for the few that have restarted most.
    fn patterns(&self) -> String {
        let mut workloads =
            Vec::from_iter(grouped(&self.restarts, |it| (&it.workload, &it.namespace)));
        workloads.sort_by_key(|(_, items)| Reverse(total(items)));
        let mut notes = String::new();
        for ((workload, namespace), items) in workloads.into_iter().take(MAX_NOTED_WORKLOADS) {
            let most = |key: fn(&Item) -> &Option<String>| {
                let mut groups = grouped(items.iter().copied(), key).into_iter();
                let is_most = |count: u64| {
                    count >= MIN_FOR_A_PATTERN
                        && 3 * u128::from(count) >= 2 * u128::from(total(&items))
                };
                groups.find_map(|(name, items)| {
                    Some((name.as_ref()?, items)).filter(|it| is_most(total(&it.1)))
                })
            };
            let on_node = most(|it| &it.node)
                .map(|(node, items)| format!("{} were on node {node}", total(&items)));
            let with_image = most(|it| &it.image).map(|(image, items)| {
                let since =
                    time::timestamp(items.iter().map(|it| it.first_at).min().unwrap_or_default());
                format!("{} were with image {image}, from {since} on", total(&items))
            });
            let shares = Vec::from_iter([on_node, with_image].into_iter().flatten()).join(", and ");
            if !shares.is_empty() {
                let line = format!(
                    "note: of {} restarts of {workload} in {namespace}, {shares}",
                    total(&items)
                );
                notes += &format!("\n{}", inert_line(&line));
            }
        }
        notes
    }

    fn timeline(&self, output: &OutputFlags) -> String {
        let rows = self.items().into_iter().map(|it| {
            [
                time::timestamp(it.first_at),
                if it.at > it.first_at { rough(it.at - it.first_at) } else { NONE.into() },
                it.pod.clone().unwrap_or(SEVERAL.into()),
                it.node.clone().unwrap_or(NONE.into()),
                it.container.clone(),
                it.image.clone().unwrap_or(NONE.into()),
                format!("{}{}", it.count, it.what),
                it.cause.into(),
                it.message.clone(),
            ]
        });
        let headings =
            ["TIME", "OVER", "POD", "NODE", "CONTAINER", "IMAGE", "RESTARTS", "CAUSE", "MESSAGE"];
        table::render(
            headings,
            rows,
            |heading| ["NODE", "IMAGE"].contains(&heading) && !output.is_wide(),
            output,
        )
    }

    /// A row for each cause in each container. The workloads that have restarted most come first.
    fn summary(&self, has_namespaces: bool, now: UnixTime, output: &OutputFlags) -> String {
        let restarts = grouped(&self.restarts, |it| (&it.namespace, &it.workload));
        let groups = grouped(self.items(), |it| {
            ((&it.namespace, &it.workload), &it.container, it.cause, it.what)
        });
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_cached_key(|((workload, ..), items)| {
            (Reverse(restarts.get(workload).map(total)), *workload, Reverse(total(items)))
        });
        let rows =
            groups.into_iter().map(|(((namespace, workload), container, cause, what), items)| {
                let last = items.iter().max_by_key(|it| it.at);
                let at = last.map(|it| it.at).unwrap_or_default();
                let [node, image] = [
                    last.and_then(|it| it.node.as_deref()),
                    last.and_then(|it| it.image.as_deref()),
                ];
                let ago =
                    format!("{} ago", rough(now.saturating_sub(at).max(Duration::from_secs(1))));
                let count = format!("{}{what}", total(&items));
                [
                    namespace,
                    workload,
                    container,
                    &count,
                    cause,
                    &ago,
                    node.unwrap_or(NONE),
                    image.unwrap_or(NONE),
                    commonest_reason(&items),
                ]
                .map(String::from)
            });
        let headings = [
            "NAMESPACE",
            "WORKLOAD",
            "CONTAINER",
            "RESTARTS",
            "CAUSE",
            "LAST",
            "NODE",
            "IMAGE",
            "MESSAGE",
        ];
        let is_hidden = |heading: &str| match heading {
            "NAMESPACE" => !has_namespaces,
            "NODE" | "IMAGE" => !output.is_wide(),
            _ => false,
        };
        table::render(headings, rows, is_hidden, output)
    }
}
