//! A table in kubectl's manner.

use model::text::inert_line;

/// Stands in a cell that has no value.
pub(crate) const NONE: &str = "-";

/// The last column takes what room it needs. Those that are `hidden` are left out.
pub(crate) fn render<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    hidden: impl Fn(&str) -> bool,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| inert_line(&cell)));
    let rows = Vec::from_iter([headings.map(String::from)].into_iter().chain(rows));
    let mut lines = vec![String::new(); rows.len()];
    for (index, _) in headings.into_iter().enumerate().filter(|(_, heading)| !hidden(heading)) {
        let column = || rows.iter().filter_map(|row| row.get(index));
        let widest = column().map(|cell| cell.chars().count()).max().unwrap_or_default();
        let width = if index + 1 == N { 0 } else { widest + 3 };
        lines.iter_mut().zip(column()).for_each(|(line, cell)| *line += &format!("{cell:width$}"));
    }
    Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
}
