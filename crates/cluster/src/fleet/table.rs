//! A table in kubectl's manner, which fits a terminal.

use std::env;

use model::text::inert_line;
use runtime::terminal::OutputFlags;

/// Stands in a cell that has no value.
pub(crate) const NONE: &str = "-";
/// A last cell that does not fit goes below its row, and is shortened to about this many lines.
const MAX_LINES: usize = 3;
const INDENT: &str = "    ";

/// Those columns that are `hidden` are left out. Nothing is shortened with `-o wide`, or for a pipe.
pub(crate) fn render<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    hidden: impl Fn(&str) -> bool,
    output: &OutputFlags,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| inert_line(&cell)));
    let rows = Vec::from_iter(
        (!output.no_headers).then(|| headings.map(String::from)).into_iter().chain(rows),
    );
    let (mut lines, mut taken) = (vec![String::new(); rows.len()], 0);
    for (index, _) in headings.into_iter().enumerate().take(N - 1).filter(|(_, it)| !hidden(it)) {
        let column = || rows.iter().filter_map(|row| row.get(index));
        let width = column().map(|cell| cell.chars().count()).max().unwrap_or_default() + 3;
        lines.iter_mut().zip(column()).for_each(|(line, cell)| *line += &format!("{cell:width$}"));
        taken += width;
    }
    let width = terminal_width().filter(|_| !output.is_wide()).unwrap_or(usize::MAX);
    let below = textwrap::Options::new(width).initial_indent(INDENT).subsequent_indent(INDENT);
    let below = below.word_splitter(textwrap::WordSplitter::NoHyphenation);
    let lines = lines.iter().zip(rows.iter().filter_map(|row| row.last())).map(|(line, last)| {
        if last.chars().count() <= width.saturating_sub(taken) {
            return format!("{line}{last}").trim_end().to_owned();
        }
        let last = shortened(last, width.saturating_mul(MAX_LINES));
        format!("{}\n{}", line.trim_end(), textwrap::fill(&last, &below))
    });
    Vec::from_iter(lines).join("\n")
}

fn terminal_width() -> Option<usize> {
    let of_terminal =
        || Some(rustix::termios::tcgetwinsize(rustix::stdio::stdout()).ok()?.ws_col.into());
    env::var("COLUMNS")
        .ok()
        .and_then(|it| it.parse().ok())
        .or_else(of_terminal)
        .filter(|it| *it > 0)
}

/// A reason begins with what has failed and ends with the app's own words, so it is the middle that goes.
fn shortened(text: &str, width: usize) -> String {
    let (length, kept) = (text.chars().count(), width.saturating_sub(1));
    if length <= width {
        return text.into();
    }
    let (start, end) = (text.chars().take(kept / 3), text.chars().skip(length - (kept - kept / 3)));
    start.chain(['…']).chain(end).collect()
}
