//! `inject` and `eject`: manifests in, manifests out. This file has their flags and their output.

use std::{fs::File, io::IsTerminal, os::unix::process::parent_id, path::PathBuf, time::Duration};

use clap::Args;
use indexmap::IndexMap;
use inject::{
    Action, Cluster, ContainerSettings, InjectSettings, Job, Journal, Note, NoteKind,
    documents::{self, MAX_INPUT_BYTES, Rewritten},
};
use model::{
    config::{ContainerSpec, RawSettings, SettingFlags, file},
    text,
};
use runtime::terminal::{CliError, emit, note};

#[derive(Args)]
pub(crate) struct Manifests {
    /// YAML or JSON files. With none, or with -, standard input is read
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print what would change instead of the manifests
    #[arg(long)]
    diff: bool,
    /// Write a patch, which names what is removed, for a workload that is already in a cluster
    #[arg(long)]
    patch: bool,
}

#[derive(Args)]
pub struct InjectArguments {
    #[command(flatten)]
    manifests: Manifests,
    /// Write nothing and exit 1 if a workload with probes was left alone and had not opted out
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    settings: InjectFlags,
}

#[derive(Args)]
pub(crate) struct InjectFlags {
    #[command(flatten)]
    pod: SettingFlags<InjectSettings>,
    #[command(flatten, next_help_heading = "Limits and holds")]
    container: SettingFlags<ContainerSpec>,
    #[command(flatten, next_help_heading = "Checks and evidence")]
    checks: SettingFlags<ContainerSettings>,
}

#[derive(Args)]
pub struct EjectArguments {
    #[command(flatten)]
    manifests: Manifests,
    /// Remove the probes too, for debugging
    #[arg(long)]
    no_probes: bool,
}

impl InjectFlags {
    pub(crate) fn settings(&self) -> Result<RawSettings, CliError> {
        let flags = [&self.pod.0, &self.container.0, &self.checks.0]
            .into_iter()
            .flat_map(Clone::clone)
            .collect();
        InjectSettings::read(&flags).map_err(|error| CliError::Usage(format!("--{error}")))?;
        Ok(flags)
    }
}

pub(crate) fn inject(arguments: InjectArguments) -> Result<(), CliError> {
    arguments.manifests.rewrite(Action::Inject(arguments.settings.settings()?), arguments.strict)
}

pub(crate) fn eject(arguments: &EjectArguments) -> Result<(), CliError> {
    arguments.manifests.rewrite(Action::Eject { without_probes: arguments.no_probes }, false)
}

impl Manifests {
    /// Nothing is written until all is well, because the output is usually piped into a cluster.
    fn rewrite(&self, action: Action, is_strict: bool) -> Result<(), CliError> {
        let job = Job { action, as_patch: self.patch };
        let standard_input = [PathBuf::from("-")];
        let paths = if self.files.is_empty() { &standard_input[..] } else { &self.files };
        let sources = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
        let (mut cluster, mut journal, mut results) =
            (Cluster::default(), Journal::default(), Vec::new());
        sources.iter().for_each(|(_, source)| documents::survey(source, &mut cluster));
        for (name, source) in sources {
            let mut rewritten =
                documents::rewrite(&source, &job, &cluster).map_err(CliError::usage(&name))?;
            if self.diff {
                let diff = similar::TextDiff::configure()
                    .timeout(Duration::from_secs(5))
                    .diff_lines(&source, &rewritten.text);
                rewritten.text = diff.unified_diff().header(&name, &name).to_string();
            }
            journal.append(std::mem::take(&mut rewritten.journal));
            results.push(rewritten);
        }
        if let Action::Inject(flags) = &job.action {
            check_container_names(flags, &journal)?;
        }
        let mut notes = Vec::from_iter(&journal.notes);
        notes.sort_by_key(|note| note.kind);
        print_notes(&notes);
        match notes.iter().filter(|note| note.kind == NoteKind::Skipped).count() {
            misses @ 1.. if is_strict => Err(CliError::Failed(format!(
                "--strict: nothing was written, because workloads with probes were not injected ({misses} in all)"
            ))),
            _ if self.diff => results.iter().try_for_each(|result| emit(result.text.as_bytes())),
            _ => write_joined(&results),
        }
    }
}

/// A name in `--containers` need not be in every workload, but one that is in none is misspelt.
fn check_container_names(flags: &RawSettings, journal: &Journal) -> Result<(), CliError> {
    let settings = InjectSettings::read(flags).unwrap_or_default();
    let known = Vec::from_iter(journal.containers.iter().map(String::as_str));
    match settings.named_containers().iter().find(|name| !journal.containers.contains(*name)) {
        Some(name) if !known.is_empty() => {
            let nearest = text::nearest(name, &known).map(|it| text::one_line(it, 63));
            let nearest = nearest.map(|it| format!("; the nearest is `{it}`")).unwrap_or_default();
            Err(CliError::Usage(format!(
                "--containers: no container in the input is named `{name}`{nearest}"
            )))
        }
        _ => Ok(()),
    }
}

/// Each workload gets a line, and each cause of a warning gets one for all its workloads.
fn print_notes(notes: &[&Note]) {
    let mut warnings = IndexMap::<&str, Vec<&str>>::new();
    for Note { kind, workload, text } in notes {
        match kind {
            NoteKind::Warning => warnings.entry(text).or_default().push(workload),
            _ => note(&format!("{workload}: {text}")),
        }
    }
    // The rarest come last, where they are seen.
    warnings.sort_by_key(|_, workloads| std::cmp::Reverse(workloads.len()));
    for (text, workloads) in warnings {
        note(&format!("warning: {text} ({})", text::first_few(&workloads)));
    }
    if notes.is_empty() {
        note("found no workload");
    }
}

fn read(path: &std::path::Path) -> Result<(String, String), CliError> {
    let (name, text) = if path.as_os_str() != "-" {
        (path.display().to_string(), file::read_file(path, MAX_INPUT_BYTES))
    } else if std::io::stdin().is_terminal() {
        return Err(CliError::Usage("name a file, or pipe manifests in".into()));
    } else {
        ("standard input".into(), file::read_text(std::io::stdin().lock(), MAX_INPUT_BYTES))
    };
    let text = text.map_err(CliError::usage(&name))?;
    Ok((name, text))
}

/// kubectl takes a stream that begins with a brace to be JSON throughout.
fn write_joined(files: &[Rewritten]) -> Result<(), CliError> {
    if let [only] = files {
        return emit(only.text.as_bytes());
    }
    let is_all_json = files.iter().all(|file| file.is_json);
    // In YAML, each object of a JSON stream has to be a document of its own.
    let parts = files.iter().flat_map(|Rewritten { text, is_json, .. }| {
        let values = if *is_json && !is_all_json { documents::json_values(text) } else { None };
        values.unwrap_or(vec![text]).into_iter().map(|text| (text, *is_json))
    });
    for (index, (text, is_json)) in parts.enumerate() {
        let text = text.trim_start_matches('\u{feff}');
        let needs_dashes = !is_all_json && (index > 0 || is_json) && !text.starts_with("---");
        let ending = if text.ends_with('\n') { "" } else { "\n" };
        [if needs_dashes { "---\n" } else { "" }, text, ending]
            .iter()
            .try_for_each(|part| emit(part.as_bytes()))?;
    }
    Ok(())
}

/// Helm 4 throws away a post-renderer's standard error, even if it fails. So as its plugin we
/// write to Helm's own standard error, or to the terminal where there is no /proc.
pub fn get_past_helm() {
    if std::env::var_os("HELM_PLUGIN_NAME").is_some() {
        let open = |path: &str| File::options().append(true).open(path);
        let helms = open(&format!("/proc/{}/fd/2", parent_id())).or_else(|_| open("/dev/tty"));
        helms.map(rustix::stdio::dup2_stderr).ok();
    }
}
