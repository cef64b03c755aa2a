//! Imports point down the list of folders, and the files of a folder form no circle.

use std::{collections::BTreeSet, fs, path::Path};

use regex_lite::Regex;

/// A folder may import from those that come after it.
const LAYERS: [&str; 7] = ["cli", "kube", "agent", "sidecar", "config", "gate", "api"];

/// The first name in each path that follows `prefix::`, within braces too.
fn imports(code: &str, prefix: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let token = Regex::new(r"\w+|[^\s:]").unwrap();
    for (at, found) in code.match_indices(&format!("{prefix}::")) {
        let (mut depth, mut is_first) = (0, true);
        for token in token.find_iter(&code[at + found.len()..]).map(|token| token.as_str()) {
            match token {
                "{" => depth += 1,
                "}" => depth -= 1,
                "," => is_first = depth == 1,
                name if std::mem::take(&mut is_first) => drop(names.insert(name.into())),
                _ => {}
            }
            if depth == 0 {
                break;
            }
        }
    }
    names
}

/// The product's code in a file or below a folder, without comments and tests.
fn code(path: &Path) -> String {
    if path.file_stem().unwrap() == "tests" {
        return String::new();
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

fn assert_no_circle(folder: &Path) {
    let mut left = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if name == "tests" {
            continue;
        }
        let needs = if path.is_dir() {
            assert_no_circle(&path);
            // The files of a subfolder reach ours by a whole path, such as `crate::check::dial`.
            let by_path = imports(&code(&path), folder.file_name().unwrap().to_str().unwrap());
            let ours = by_path.into_iter().filter(|other| {
                *other != name
                    && ["", "rs"].iter().any(|it| folder.join(other).with_extension(it).exists())
            });
            ours.chain(imports(&code(&path.join("mod.rs")), "super")).collect()
        } else {
            imports(&code(&path), "super")
        };
        if name != "mod" {
            left.push((name, needs));
        }
    }
    // What is no sibling can only be an item of mod.rs, which in turn declares the importer.
    let mut done = BTreeSet::new();
    while let Some(index) = left.iter().position(|(_, needs)| needs.is_subset(&done)) {
        done.insert(left.swap_remove(index).0);
    }
    assert!(left.is_empty(), "a circle in {}: {left:?}", folder.display());
}

#[test]
fn imports_point_down_and_form_no_circle() {
    for (depth, name) in LAYERS.into_iter().enumerate() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name);
        for import in imports(&code(&folder), "crate") {
            assert!(LAYERS[depth..].contains(&&*import), "{name} imports {import}");
        }
        assert_no_circle(&folder);
    }
}

#[test]
fn imports_are_found_within_braces_and_in_expressions() {
    let code = "use super::{a::{B, C}, d, E};\nfn f() { super::g::h(x, y) }";
    assert_eq!(Vec::from_iter(imports(code, "super")), ["E", "a", "d", "g"]);
}
