//! `inject` and `eject`.

use std::{io::IsTerminal, path::PathBuf, time::Duration};

use clap::Args;

use super::{CliError, emit, note};
use crate::{
    config::input,
    inject::{self, Action, Job, MAX_INPUT_BYTES, RawSettings, Rewritten, Settings},
};

#[derive(Args)]
pub struct Manifests {
    /// YAML or JSON files [default: standard input, also named -]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print what would change instead of the manifests
    #[arg(long)]
    diff: bool,
    /// Name what is removed, so that it also goes from a live workload
    #[arg(long)]
    patch: bool,
}

// The values stay text here, because annotations set the same things and are read the same way.
#[derive(Args)]
pub struct InjectArguments {
    #[command(flatten)]
    manifests: Manifests,
    /// Write nothing and exit 1 if a workload with probes was left alone without asking to be
    #[arg(long)]
    strict: bool,
    /// The sidecar's image [default: readylatch, at this version]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// native, or classic for Kubernetes before 1.29 [default: native]
    #[arg(long)]
    layout: Option<String>,
    /// The sidecar's port [default: 7311]
    #[arg(long)]
    port: Option<String>,
    /// http, grpc or exec, or one for each probe: live=exec,ready=grpc
    #[arg(long)]
    style: Option<String>,
    /// Only these containers, separated by commas
    #[arg(long, value_name = "NAMES")]
    containers: Option<String>,
    /// Only these probes, of live, ready and startup
    #[arg(long)]
    probes: Option<String>,
    /// Enforce liveness after this long even if the app was never ready, or never
    /// [default: 30m, unless another limit is given]
    #[arg(long, value_name = "D")]
    enforce_after: Option<String>,
    /// Fail liveness if the app has not been ready after this long, or never
    #[arg(long, value_name = "D")]
    startup_deadline: Option<String>,
    /// http://:PORT/PATH, or file:///PATH on one of the app's volumes
    #[arg(long, value_name = "CHECK")]
    progress: Option<String>,
    /// Count only this regular expression's last match as progress
    #[arg(long, value_name = "REGEX")]
    progress_pattern: Option<String>,
    /// Fail liveness if a boot shows no progress for this long
    #[arg(long, value_name = "D")]
    stall_timeout: Option<String>,
}

#[derive(Args)]
pub struct EjectArguments {
    #[command(flatten)]
    manifests: Manifests,
    /// Remove the probes too, for debugging
    #[arg(long)]
    no_probes: bool,
}

pub fn inject(arguments: InjectArguments) -> Result<(), CliError> {
    let flags = [
        ("image", arguments.image),
        ("layout", arguments.layout),
        ("port", arguments.port),
        ("style", arguments.style),
        ("containers", arguments.containers),
        ("probes", arguments.probes),
        ("enforce-after", arguments.enforce_after),
        ("startup-deadline", arguments.startup_deadline),
        ("progress", arguments.progress),
        ("progress-pattern", arguments.progress_pattern),
        ("stall-timeout", arguments.stall_timeout),
    ];
    let flags: RawSettings =
        flags.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
    Settings::read(&flags).map_err(|error| CliError::Usage(format!("--{error}")))?;
    arguments.manifests.rewrite(Action::Inject(flags), arguments.strict)
}

pub fn eject(arguments: &EjectArguments) -> Result<(), CliError> {
    arguments.manifests.rewrite(Action::Eject { without_probes: arguments.no_probes }, false)
}

impl Manifests {
    /// Nothing is written until all is well, because the output is usually piped into a cluster.
    fn rewrite(&self, action: Action, is_strict: bool) -> Result<(), CliError> {
        let job = Job { action, as_patch: self.patch };
        let standard_input = [PathBuf::from("-")];
        let mut results = Vec::new();
        for path in if self.files.is_empty() { &standard_input[..] } else { &self.files } {
            let (name, source) = read(path)?;
            let mut rewritten = inject::rewrite(&source, &job)
                .map_err(|error| CliError::Usage(format!("{name}: {error}")))?;
            if self.diff {
                let diff = similar::TextDiff::configure()
                    .timeout(Duration::from_secs(5))
                    .diff_lines(&source, &rewritten.text);
                rewritten.text = diff.unified_diff().header(&name, &name).to_string();
            }
            results.push(rewritten);
        }
        let notes = || results.iter().flat_map(|result| &result.notes);
        notes().for_each(|line| note(&line.text));
        if notes().next().is_none() {
            note("found no workload");
        }
        match notes().filter(|note| note.is_miss).count() {
            misses @ 1.. if is_strict => Err(CliError::Failed(format!(
                "--strict: {misses} with probes left alone, so nothing was written"
            ))),
            _ if self.diff => results.iter().try_for_each(|result| emit(result.text.as_bytes())),
            _ => write_joined(&results),
        }
    }
}

fn read(path: &std::path::Path) -> Result<(String, String), CliError> {
    let (name, text) = if path.as_os_str() != "-" {
        (path.display().to_string(), input::read_file(path, MAX_INPUT_BYTES))
    } else if std::io::stdin().is_terminal() {
        return Err(CliError::Usage("name a file, or pipe manifests in".into()));
    } else {
        ("standard input".into(), input::read_text(std::io::stdin().lock(), MAX_INPUT_BYTES))
    };
    let text = text.map_err(|error| CliError::Usage(format!("{name}: {error}")))?;
    Ok((name, text))
}

/// kubectl takes a stream that begins with a brace to be JSON throughout.
fn write_joined(files: &[Rewritten]) -> Result<(), CliError> {
    if let [only] = files {
        return emit(only.text.as_bytes());
    }
    let is_all_json = files.iter().all(|file| file.is_json);
    for (index, file) in files.iter().enumerate() {
        let text = file.text.trim_start_matches('\u{feff}');
        let needs_dashes = !is_all_json && (index > 0 || file.is_json) && !text.starts_with("---");
        let ending = if text.ends_with('\n') { "" } else { "\n" };
        [if needs_dashes { "---\n" } else { "" }, text, ending]
            .iter()
            .try_for_each(|part| emit(part.as_bytes()))?;
    }
    Ok(())
}
